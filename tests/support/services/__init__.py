"""Runs a service, a server or a rank under a test's control."""
