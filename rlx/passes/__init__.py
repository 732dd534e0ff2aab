"""Graph to graph: rewrites that keep a graph's meaning."""

from rlx.ir import Graph

__all__ = ["optimize"]


def optimize(graph: Graph) -> Graph:
    return graph
