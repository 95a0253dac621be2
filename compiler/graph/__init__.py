"""Our own ONNX graph: traced from a source, and cut for ranks and drafters."""
