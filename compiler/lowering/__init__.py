"""Rewrites a traced graph for a back end, and quantises its weights."""
