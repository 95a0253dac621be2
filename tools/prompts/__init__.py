"""Prompt files, the built-in prompts, and a way to answer them all."""
