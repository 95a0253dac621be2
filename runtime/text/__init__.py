"""Between text and tokens: chat templates, detokenizing and stop strings."""
