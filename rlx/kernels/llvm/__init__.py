"""From a program of loops to LLVM assembly, and from that to object code."""
