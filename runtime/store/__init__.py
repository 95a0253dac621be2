"""The cache of bundles that were compiled on demand, from a model's name or files."""
