"""The sources of guesses. All have one interface, and add to one tree."""
