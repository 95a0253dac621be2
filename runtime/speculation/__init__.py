"""The decode step, and the trees, drafters and verifiers that it is made of."""
