"""Reads a decoder out of another exporter's ONNX file. docs/models.md describes the method."""
