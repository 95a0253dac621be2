"""`specc tune --head`: trains a draft head on the target's features."""
