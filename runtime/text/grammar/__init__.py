"""Structured answers: writing a grammar, compiling it, and finding the tokens that it allows."""
