"""Looks into a bundle, and into how it decodes."""
