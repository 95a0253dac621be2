"""`make bench-gpu`: the GPU path, timed on seeded random weights of real shapes."""
