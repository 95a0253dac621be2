"""The default back end: ONNX Runtime with the operators of plugins_cpu."""
