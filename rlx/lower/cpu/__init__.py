"""From a graph to the loops of one native function: in what order, on what lanes and threads."""
