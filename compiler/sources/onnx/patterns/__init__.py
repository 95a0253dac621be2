"""Recognises a decoder's parts in a foreign graph, without running it."""
