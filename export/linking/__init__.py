"""Links the stages of a whole model into model.onnx, one graph from token ids to logits."""
