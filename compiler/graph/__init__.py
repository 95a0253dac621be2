"""Traces a source into specc's ONNX graph, and cuts that graph for ranks and drafters."""
