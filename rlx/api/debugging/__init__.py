"""Running plain Python, comparing with it, and finding where a NaN came from."""
