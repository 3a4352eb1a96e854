"""Readers for weights and configs: local directories, the Hub and presets."""
