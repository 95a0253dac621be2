"""Which requests run when, and the thread that runs them."""
