"""Rewrites a JSON Schema as Lark rules whose every sentence fits it.

llguidance reads schemas too, but it rounds their numbers to doubles, lets through some that an
exclusive bound forbids, and lets an escaped key repeat a property. A schema cannot express the
cure, so only strings and some multiples reach llguidance as schemas.

This package runs in the trial's process, so it imports nothing from the rest of specc.
"""
