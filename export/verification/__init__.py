"""Runs an export's saved files against the float64 references."""
