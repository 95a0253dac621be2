"""The torch back end, which runs the decoder of `models` on a GPU or a CPU."""
