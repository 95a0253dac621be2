"""Converts between text and tokens: chat templates, grammars, detokenizing and stop strings."""
