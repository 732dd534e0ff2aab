"""What rewritten code calls: Python's own operations, on traced values."""
