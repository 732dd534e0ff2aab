"""Graph to graph: derivatives and batching."""
