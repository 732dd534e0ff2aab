"""From a graph to something that a device can run."""
