"""The torch decoder that the compiler traces, and the model families that map on to it."""
