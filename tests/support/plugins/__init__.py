"""Our pytest plugins."""
