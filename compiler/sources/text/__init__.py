"""Reads a source's tokenizer, chat template and generation config."""
