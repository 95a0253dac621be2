"""Writes files safely. `specc triton` uses it too, so this file imports nothing."""
