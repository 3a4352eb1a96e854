"""Compiles an export's graphs with TensorRT."""
