"""Runs a target that is spread over the processes that torchrun starts."""
