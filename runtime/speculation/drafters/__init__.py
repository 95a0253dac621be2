"""A drafter guesses the target's next tokens. All have one interface, and add to one tree."""
