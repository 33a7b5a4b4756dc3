"""GBNF for the JSON numbers between two bounds."""

import math
from fractions import Fraction

_DIGITS = 16  # on either side of the point, where no bound asks for more
_FINEST = 340  # places that reach below the smallest double


def bounded(low: float | None, high: float | None, whole: bool) -> str | None:
    """The bounds are inclusive. None if no number lies between them. No exponent is written."""
    for places in [0] if whole else range(_DIGITS, _FINEST + _DIGITS, _DIGITS):
        # From here on numbers are integers, in units of the last place.
        unit = 10**places
        first = None if low is None else math.ceil(Fraction(str(low)) * unit)
        last = None if high is None else math.floor(Fraction(str(high)) * unit)
        digits = max(_DIGITS, len(str(abs(first or last or 0) // unit)) + 1)
        first = 1 - 10**digits * unit if first is None else first
        last = 10**digits * unit - 1 if last is None else last
        if first <= last:
            positive = _unsigned(max(first, 0), last, places)
            negative = _unsigned(max(-last, 1), -first, places)
            return _either(positive + ([f'"-" {_either(negative)}'] if negative else []))
    return None


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _unsigned(first: int, last: int, places: int) -> list[str]:
    """One alternative for each length of the whole part."""
    if first > last:
        return []
    low, high = str(first).zfill(places + 1), str(last).zfill(places + 1)
    return [
        _between(
            low if length == len(low) else "1".ljust(length, "0"),
            high if length == len(high) else "9" * length,
            length - places,
        )
        for length in range(len(low), len(high) + 1)
    ]


def _between(low: str, high: str, whole: int) -> str:
    """Digit strings from `low` to `high`, with a point after `whole` digits. Zeros at the end may be left off."""
    if not low:
        return ""
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if (low, high) == (zeros + "0", nines + "9"):
        if whole < 0:
            return f"[0-9]{{0,{len(low)}}}"
        fraction = f' ("." [0-9]{{1,{len(low) - whole}}})?' if len(low) > whole else ""
        return (f"[0-9]{{{whole}}}" if whole else "") + fraction

    first, last = int(low[0]), int(high[0])
    if first == last:
        branches = [(first, last, low[1:], high[1:])]
    else:
        branches = []
        if low[1:] != zeros:
            branches.append((first, first, low[1:], nines))
            first += 1
        if high[1:] != nines:
            branches.append((last, last, zeros, high[1:]))
            last -= 1
        if first <= last:
            branches.append((first, last, zeros, nines))
    body = _either([f"[{start}-{end}] {_between(a, b, whole - 1)}" for start, end, a, b in branches])
    if whole == 0:
        body = f'("." {body})'
    return body + "?" if whole <= 0 and not low.strip("0") else body
