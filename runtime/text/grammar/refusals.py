"""Says why a grammar cannot be enforced."""

import re

from specc.runtime.errors import SpeccError

_TOO_LARGE = "it is too large; use fewer or simpler properties, alternatives and patterns"
# What llguidance says, and what that means for the user.
_CAUSES = {
    r"NoExtension\w*": "no text fits it, or it leads to a point that no text can follow",
    r"Current row has \d+ items|Too many items": (
        "too many alternatives or optional parts can come at one point"
    ),
    r"initial lexer configuration \(grammar\) too big|grammar size \(number of symbols\) too big": (
        _TOO_LARGE
    ),
    r"too many (expressions constructed|states)": "one of its patterns is too complex to follow",
}
_PREFIX = r"(in the tool \S+, )?(?:at \d+\(\d+\): |Parser Error: |lexer error: )*"
_BAD_REGEX = r"(invalid regex .*?) \(in regex\): regex parse error:.*?\serror: (.*?)(?:\s\d+ \| |$)"


def refusal(reason: str) -> SpeccError:
    return SpeccError(f"the answer's structure cannot be enforced: {plainly(reason):.400}")


def plainly(reason: str) -> str:
    """Rewords a failure of llguidance for the user. Any other text stays as it is."""
    for sign, cause in _CAUSES.items():
        if match := re.match(f"{_PREFIX}(?:{sign})", reason):
            return (match[1] or "") + cause
    if match := re.match(_PREFIX + _BAD_REGEX, reason, re.DOTALL):
        return f"{match[2]:.200}: {match[3].strip()}"
    return reason
