"""Devices, their buffers, and executables."""
