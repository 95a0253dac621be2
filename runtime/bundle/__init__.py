"""A compiled bundle on disk: its manifest, its contract tables and its files."""
