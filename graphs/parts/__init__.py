"""The components of the blocks."""
