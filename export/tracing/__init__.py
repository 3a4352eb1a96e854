"""Traces a block into its ONNX graphs, and writes its weights file."""
