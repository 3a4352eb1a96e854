"""DeepSeek-V4's checkpoints."""
