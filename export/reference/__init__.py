"""An independent reference implementation of each block, in float64 NumPy, that shares no code with graphs/."""
