"""Replaces the attention modules of a transformers DeepSeek-V4 model with exported layers."""
