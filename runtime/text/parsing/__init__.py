"""Splits an answer into thinking, text and tool calls, in each family's format."""
