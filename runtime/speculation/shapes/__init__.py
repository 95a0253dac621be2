"""A shape decides how large each step's tree is. It is fixed, or `auto`."""
