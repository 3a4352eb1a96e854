"""Runs one stage for one call: argument validation, graph selection and execution."""
