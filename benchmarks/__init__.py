"""Benchmarks against baseline implementations. docs/performance.md has the results and the method."""
