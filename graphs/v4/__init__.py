"""The DeepSeek-V4 attention layer."""
