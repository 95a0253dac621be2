"""What the GPU back ends share: the kernels, and an engine made of CUDA graphs."""
