"""JSON Schemas to test with."""
