"""The engine contract, and the back ends that implement it."""
