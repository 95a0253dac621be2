"""`make bench-gpu`, which times the kernels and whole models on a GPU."""
