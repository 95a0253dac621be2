"""The decode step on a GPU, where a step starts from the last one's results without the host."""
