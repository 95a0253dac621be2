"""Reads the part of a checkpoint that sees: its encoder, and its processor's settings."""
