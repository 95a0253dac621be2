"""The command line, and the measurements behind it."""
