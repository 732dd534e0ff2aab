"""The "cpu" device, and its native backend."""
