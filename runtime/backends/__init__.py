"""The back ends that execute ONNX graphs."""
