"""The HTTP server of `specc serve`."""
