"""From a fused kernel to Triton source, and on to a binary."""
