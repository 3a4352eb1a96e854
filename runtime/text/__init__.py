"""Tokenization, chat templates, logits processing and sampling."""
