"""Triton kernels for NVIDIA GPUs. They are compiled and launched without PyTorch."""
