"""Runs a whole model as a pipeline of Ray actors."""
