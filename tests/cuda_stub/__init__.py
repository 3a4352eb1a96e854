"""A stub CUDA driver and runtime that execute no kernels, and the tests that run against them in a subprocess."""
