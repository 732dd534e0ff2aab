"""Runs a GPU schedule: one device, buffer and executable, over a driver for each kind of GPU."""
