"""Reads models and tokenizers from the hub, a checkpoint folder, or a GGUF or ONNX file."""
