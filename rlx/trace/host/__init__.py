"""Python values on their way into and out of a call."""
