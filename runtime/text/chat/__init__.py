"""Renders a conversation through the model's chat template."""
