"""Builds and runs the native operators, and says what each must compute."""
