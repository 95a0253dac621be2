"""Reads Hugging Face checkpoints: plain, quantised, with an adapter, or of a draft head."""
