"""Finding the work that NVIDIA's libraries do fastest, and handing it to them as routines."""
