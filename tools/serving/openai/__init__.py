"""`specc serve`: the OpenAI-compatible server."""
