"""The trace in progress, and its journal of writes."""
