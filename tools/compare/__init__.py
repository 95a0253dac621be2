"""`make compare`: specc and its peers on the same models, prompts and threads, in turns."""
