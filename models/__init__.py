"""The torch decoder that export traces, and the model families that map on to it."""
