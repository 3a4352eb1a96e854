"""Continuous batching of many requests on one model."""
