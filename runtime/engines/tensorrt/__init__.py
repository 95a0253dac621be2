"""The TensorRT back end: plans built from the graphs of a bundle, driven through pycuda."""
