"""Turns a checkpoint or an exported graph into a bundle."""
