"""DeepSeek-V4.1 attention, built from V4's components."""
