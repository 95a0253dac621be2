"""Reads ONNX files: our own exports, and other exporters' as docs/models.md describes."""
