"""The GPU back ends share these kernels, and an engine made of CUDA graphs."""
