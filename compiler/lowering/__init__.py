"""Rewrites our graph for a back end, and quantises its weights."""
