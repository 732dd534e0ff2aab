"""From a graph to a schedule of fused kernels over one arena."""
