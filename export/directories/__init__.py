"""Exclusive, atomic writes to an export directory."""
