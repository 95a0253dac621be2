"""Reads GGUF files, llama.cpp's format, as llama.cpp itself does."""
