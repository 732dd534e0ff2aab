"""How a call is compiled and run: its forms, its pipeline, and what wraps its executable."""
