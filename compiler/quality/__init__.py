"""Measures how far a compiled model is from its source, and cures a default type that harms it."""
