"""The format of an export directory, and its readers."""
