"""DeepSeek-V4.1: config parsing and cross-layer sharing."""
