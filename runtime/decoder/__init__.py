"""Runs the decoder stages between the attention layers of a whole model."""
