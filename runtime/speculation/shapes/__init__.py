"""How large each step's tree is: a fixed shape, or `auto`."""
