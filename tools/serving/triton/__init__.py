"""`specc triton`: a model for Triton Inference Server's Python backend."""
