"""Kernels that replace a stage's graphs. `registry` imports neither Numba, for a CPU, nor Triton, for a GPU."""
