"""Says why a grammar cannot be enforced."""

from specc.runtime.errors import SpeccError


def refusal(reason: str) -> SpeccError:
    return SpeccError(f"the answer's structure cannot be enforced: {reason:.300}")
