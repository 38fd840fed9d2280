"""The audit of a scorer on preferences."""
