"""Runs rows on an engine: the pages of the KV cache, block tables, and batching."""
