"""Sequence state: its buffers, atomic updates and snapshots."""
