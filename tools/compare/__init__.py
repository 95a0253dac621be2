"""`make compare`, which times specc and other runtimes, its peers, on the same prompts."""
