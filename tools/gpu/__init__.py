"""Keeps the released name of the GPU benchmark, which lives in bench/gpu."""
