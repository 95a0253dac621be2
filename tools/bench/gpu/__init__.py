"""Tools for the GPU path: random models of real shapes, the host's time, and `make prove-gpu`."""
