"""The commands and their flags. The work is done elsewhere."""
