"""Reads models and tokenizers: from the hub, a checkpoint folder or an ONNX file."""
