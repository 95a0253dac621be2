"""Between text and tokens: chat templates, tokenizing, detokenizing and stop strings."""
