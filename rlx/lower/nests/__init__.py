"""From a graph to a plan of loop nests over buffers, for any processor."""
