"""The OpenAI-compatible server and the Triton model. Both run on a `RuntimeClient`."""
