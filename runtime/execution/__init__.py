"""Runs rows on an engine: the paged cache, each sequence's cache groups, and batching."""
