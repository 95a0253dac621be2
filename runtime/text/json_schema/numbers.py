"""Finds the numbers that a schema allows, and writes regexes for their spellings."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

_LARGEST = 10**308  # The default bound, since a client would read 1e309 as infinity.
_SMALLEST = Decimal("5e-324")
_UP, _DOWN = (Context(40, rounding) for rounding in (ROUND_CEILING, ROUND_FLOOR))  # 128 bits fit.
_MOST_LISTED = 1000
_MOST_REMAINDERS = 4096  # llguidance searches them all, and stalls in mid-answer on more.
_MOST_EXACT, _MOST_WHOLE = 10**15, 2**63 - 1024  # llguidance's bounds are doubles, then int64.


class Bound(NamedTuple):
    """A lower bound. An upper one is negated. Of two, the greater is the stricter."""

    value: float
    is_exclusive: bool

    def admits(self, number: float) -> bool:
        return number > self.value if self.is_exclusive else number >= self.value

    def first_multiple(self, step: Fraction) -> int:
        """Returns the least admitted count of steps, even if the number is read as a double."""
        if step.denominator == 1:
            count = Fraction(self.value) / step
            return math.floor(count) + 1 if self.is_exclusive else math.ceil(count)
        least = self.double()  # Past 2^53, its shortest spelling may be an integer below it.
        return math.ceil(Fraction(str(least) if abs(least) < 2**53 else least) / step)

    def double(self) -> float:
        """Returns the least admitted double. No greater decimal is rounded to one below it."""
        nearest = float(min(max(self.value, -sys.float_info.max), sys.float_info.max))
        return nearest if self.admits(nearest) else math.nextafter(nearest, math.inf)


class Numbers:
    """The numbers that fit all of some schemas."""

    def __init__(self, schemas: Sequence[Mapping[str, Any]], is_integer: bool) -> None:
        self._least = _bound(schemas, "minimum", "exclusiveMinimum", 1)
        self._most = _bound(schemas, "maximum", "exclusiveMaximum", -1)
        self._low, self._high = (  # These bound the numbers that a model makes up.
            Bound(-_LARGEST, False) if bound.value == -math.inf else bound
            for bound in (self._least, self._most)
        )
        steps = [Fraction(str(each["multipleOf"])) for each in schemas if "multipleOf" in each]
        steps += [Fraction(1)] * is_integer
        numerator = math.lcm(*(step.numerator for step in steps))
        self._step = steps and Fraction(numerator, math.gcd(*(s.denominator for s in steps)))

    def admits(self, number: float) -> bool:
        exact = Fraction(number) if number == int(number) else Fraction(str(number))
        is_multiple = not self._step or exact % self._step == 0
        return is_multiple and self._least.admits(number) and self._most.admits(-number)

    def is_below(self, other: "Numbers") -> bool:
        most, least = self._most, other._least
        return not (least.admits(-most.value) and most.admits(-least.value))

    def lexeme(self) -> str | dict[str, Any] | None:
        """Returns a terminal, a schema that llguidance gets right, or None if no number fits.

        An empty schema means that the step has too many digits to be enforced.
        """
        if math.inf in (self._low.double(), self._high.double()):
            return None
        if not (step := self._step):
            return self._reals()
        first, last = self._low.first_multiple(step), -self._high.first_multiple(step)
        low, high = first * step, last * step
        if last - first <= (0 if step == 1 else _MOST_LISTED):
            return _terminal([_multiple(count * step) for count in range(first, last + 1)])
        if step.denominator == 1 and (endings := _endings(int(step))):
            integers = _integers(int(low), int(high))
            return (f"/{integers}/" + f" & /{endings}/" * (step > 1)) if integers else None
        if step.numerator == 1 and (fractions := _fractions(step.denominator)):
            return (reals := self._reals()) and rf"{reals} & /-?[0-9]+(\.{fractions})?/"
        return _delegated(low, high, step)

    def _reals(self) -> str | None:
        low, high = self._low.double(), -self._high.double()
        first, last = (  # A client may read a long integer as a double too.
            math.ceil(bound.double() if bound.is_exclusive else bound.value)
            for bound in (self._low, self._high)
        )
        reals = _signed(Decimal(repr(low)), Decimal(repr(high)), is_integer=False)
        return _terminal([*reals, *filter(None, [_integers(first, -last)])])


def _bound(schemas: Sequence[Mapping[str, Any]], closed: str, opened: str, sign: int) -> Bound:
    bounds = []
    for schema in schemas:
        exclusive = schema.get(opened, False)  # In draft 4, it is a flag on the other keyword.
        if closed in schema:
            bounds.append(Bound(sign * schema[closed], exclusive is True))
        if not isinstance(exclusive, bool):
            bounds.append(Bound(sign * exclusive, True))
    return max(bounds, default=Bound(-math.inf, False))


def _delegated(low: Fraction, high: Fraction, step: Fraction) -> dict[str, Any]:
    """Returns a schema for llguidance, with closed bounds that it does not round."""
    if step * 10 ** _places(step) > _MOST_REMAINDERS:
        return {}
    if step.denominator == 1:
        least, most = (int(Bound(max(int(n), -_MOST_WHOLE), False).double()) for n in (low, -high))
        return {"type": "integer", "multipleOf": int(step), "minimum": least, "maximum": -most}
    limit = _MOST_EXACT // 10 ** _places(step) // step * step
    bounds = {"minimum": float(max(low, -limit)), "maximum": float(min(high, limit))}
    return {"type": "number", "multipleOf": float(step), **bounds}


def _terminal(regexes: Sequence[str]) -> str | None:
    return f"/{'|'.join(regexes)}/" if regexes else None


def _places(number: Fraction) -> int:
    return next(n for n in range(400) if 10**n % number.denominator == 0)


def _multiple(number: Fraction) -> str:
    if not (places := _places(number)):
        return str(number)
    whole, fraction = divmod(int(abs(number) * 10**places), 10**places)
    return rf"{'-' * (number < 0)}{whole}\.{fraction:0{places}}0*"


def _endings(step: int) -> str | None:
    """Returns a regex for the multiples of a step such as 5 or 1000, by their last digits."""
    places = next((n for n in range(40) if 10**n % step == 0), None)
    if places is None or 10**places // step > _MOST_LISTED:
        return None
    short = [*map(str, range(0, 10**places, step))]
    return f"-?({'|'.join(short)}|[0-9]+({'|'.join(each.zfill(places) for each in short)}))"


def _fractions(parts: int) -> str | None:
    """Returns a regex for what follows the point in the multiples of 1/parts."""
    if parts == 10 ** (places := _places(Fraction(1, parts))):
        return f"[0-9]{{1,{places}}}0*"
    if parts > _MOST_LISTED:
        return None
    return _either(["0+", *(_multiple(Fraction(n, parts))[3:] for n in range(1, parts))])


def _integers(first: int, last: int) -> str:
    return "|".join(_signed(Decimal(first), Decimal(last), is_integer=True))


def _signed(low: Decimal, high: Decimal, is_integer: bool) -> Iterator[str]:
    """Yields regexes for the range's integers, or for its numbers with a point or an exponent."""
    least = Decimal(1) if is_integer else _SMALLEST
    if low <= 0 <= high:
        yield "0" if is_integer else r"0\.0+"
    for sign, start, end in (("", low, high), ("-", high.copy_negate(), low.copy_negate())):
        start, end = _UP.plus(max(start, least)), _DOWN.plus(end)
        if start <= end:
            yield sign + _either([*_positive(start, end, is_integer)])


def _positive(low: Decimal, high: Decimal, is_integer: bool) -> Iterator[str]:
    """Yields regexes for a positive range. Only its end powers of ten restrict the digits."""
    first, last = low.adjusted(), high.adjusted()
    least, most = ("".join(map(str, each.as_tuple().digits)).rstrip("0") for each in (low, high))
    ends = [(first, least, most)] if first == last else [(first, least, None), (last, "1", most)]
    point = "" if is_integer else r"\."
    for power, start, end in ends:
        if power >= 0:
            yield _digits(start, end, power + 1, point)
        else:
            yield rf"0\.0{{{-power - 1}}}" + _digits(start, end, -1, point)
        if point:
            mantissas = [_digits(start, end, 1, each) for each in (point, "")]
            yield _either([*filter(None, mantissas)]) + _exponents(power, power)
    first, last = first + 1, last - 1
    if max(first, 0) <= last:
        yield f"[1-9][0-9]{{{max(first, 0)},{last}}}" + (point and r"\.[0-9]+")
    if first <= min(last, -1):
        yield rf"0\.0{{{-min(last, -1) - 1},{-first - 1}}}[1-9][0-9]*"
    if point and first <= last:
        yield r"[1-9](\.[0-9]+)?" + _exponents(first, last)


def _exponents(first: int, last: int) -> str:
    signed = ((r"\+?", _integers(max(first, 0), last)), ("-", _integers(max(-last, 1), -first)))
    return "[eE]" + _either([f"{sign}0?({digits})" for sign, digits in signed if digits])


def _digits(low: str, high: str | None, whole: int, point: str) -> str:
    """Returns a regex for digits from `low` to `high`, each padded with zeros, or "" if none fit.

    `whole` digits come before the point, which is behind if that is negative. With no `point`,
    the number ends there.
    """
    if not low and not high:
        digit = "[0-9]" if high is None else "0"
        return f"{digit}*" if whole < 0 else f"{digit}{{{whole}}}" + (point and f"{point}{digit}+")
    if whole == 0 and not point:
        return "" if low else "()"
    first, last = int(low[:1] or 0), 9 if high is None else int(high[:1] or 0)
    rest = None if high is None else high[1:]
    steps = [(str(first), low[1:], rest if first == last else None)]
    steps += [(f"[{first + 1}-{last - 1}]", "", None)] * (first + 1 < last)
    steps += [(str(last), "", rest)] * (first < last)
    tails = [(digit, _digits(start, end, whole - 1, point)) for digit, start, end in steps]
    if not (found := [digit + tail for digit, tail in tails if tail]):
        return ""
    return (point if whole == 0 else "") + _either(found) + ("?" if whole < 0 and not low else "")


def _either(regexes: Sequence[str]) -> str:
    return f"({'|'.join(regexes)})"
