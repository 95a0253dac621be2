"""CUDA sources, which `specc build-plugins` compiles on the machine that needs them."""
