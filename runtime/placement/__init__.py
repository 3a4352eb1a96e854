"""Decides which device holds each layer of a whole model."""
