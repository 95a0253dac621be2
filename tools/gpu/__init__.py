"""`make bench-gpu`, which times the attention kernel and whole models on a GPU."""
