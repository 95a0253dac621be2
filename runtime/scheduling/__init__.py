"""Decides which requests run in each step, and runs the steps on a thread of its own."""
