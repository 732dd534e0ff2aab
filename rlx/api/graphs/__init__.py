"""The graph-level interface: building a graph, and running it with inputs by name."""
