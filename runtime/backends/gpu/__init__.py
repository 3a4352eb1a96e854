"""NVIDIA GPUs, through ONNX Runtime's CUDA provider or TensorRT."""
