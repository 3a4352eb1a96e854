"""ONNX Runtime's CPU provider, with one session and one copy of the weights for a whole stack."""
