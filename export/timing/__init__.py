"""Benchmarks an export, and measures the machine's roofline."""
