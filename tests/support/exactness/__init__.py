"""Holds sampled answers against their exact distribution."""
