"""The torch back end: the decoder of `models`, on a GPU or a CPU."""
