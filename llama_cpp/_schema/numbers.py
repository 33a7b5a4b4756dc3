"""Patterns and automata for the JSON numbers between two bounds."""

import math
import re
from collections.abc import Set
from fractions import Fraction

from .automata import Automaton, Search, explore
from .regex import Ranges, parse
from .rules import DIGITS, PLACES

_FINEST = 340  # places that reach below the smallest double
_EXPONENTS = 307
# In a multiple: the state for its bounds, ten times the remainder, the digits after the point, whether it may end.
_Place = tuple[int, int, int | None, bool]
_PLACES = re.compile(r"(\[0-9]\{[01],)\d+}")  # only the digits after the point have such counts


def exact(number: float) -> Fraction:
    """As it was written, and not as a double has rounded it."""
    return Fraction(str(number))


def bounded(low: float | None, high: float | None, whole: bool, capped: bool = True) -> str | None:
    """The bounds are inclusive. None if no number lies between them. No exponent is written."""
    for places in [0] if whole else range(PLACES, _FINEST + PLACES, PLACES):
        # From here on numbers are integers, in units of the last place.
        unit = 10**places
        first = None if low is None else math.ceil(exact(low) * unit)
        last = None if high is None else math.floor(exact(high) * unit)
        digits = max(DIGITS, len(str(abs(first or last or 0) // unit)) + 1)
        first = 1 - 10**digits * unit if first is None else first
        last = 10**digits * unit - 1 if last is None else last
        if first <= last:
            positive = _unsigned(max(first, 0), last, places, endless=high is None and not capped)
            negative = _unsigned(max(-last, 1), -first, places, endless=low is None and not capped)
            pattern = _either(positive + ([f"-{_either(negative)}"] if negative else []))
            return pattern if capped else _PLACES.sub(r"\1}", pattern)
    return None


def scientific(low: float | None, high: float | None) -> list[str]:
    """Numbers with an exponent, such as 1e-05, whose digits before it lie between the bounds too.

    Otherwise a model that wants 85 under a maximum of 1 could say the 8, and would have to make up an exponent.
    """
    found = []
    for sign, near, far in (("", low, high), ("-", high and -high, low and -low)):
        smallest, largest = max(1, near or 0), 10 if far is None else min(10, far)
        if smallest > largest:
            continue
        powers = range(-_EXPONENTS, _EXPONENTS + 1)
        first = next(power for power in powers if not near or near < 0 or float(f"{smallest}e{power}") >= near)
        last = next(power for power in powers[::-1] if far is None or float(f"{largest}e{power}") <= far)
        exponents = [rf"\+?0?{bounded(0, last, True)}", *([f"-0?{bounded(0, -first, True)}"] if first else [])]
        found.append(f"{sign}{bounded(smallest, largest, False)}[Ee]{_either(exponents)}")
    return found


def multiples(
    low: float | None, high: float | None, whole: bool, of: Set[Fraction], but_not: Set[Fraction]
) -> Automaton:
    """The numbers between the bounds that each of `of` divides, and none of `but_not`."""
    # Counting the digits of a number without a bound would multiply the states, so each long run is left open.
    pattern = bounded(low, high, whole, capped=False)
    numbers = Search([parse(f"^{pattern}$", set())]).automaton()
    places = 0
    while any((divisor * 10**places).denominator > 1 for divisor in (*of, *but_not)):
        places += 1
    wanted, unwanted = ([int(divisor * 10**places) for divisor in divisors] for divisors in (of, but_not))
    modulus = math.lcm(*wanted, *unwanted)

    def fits(value: int) -> bool:
        return not any(value % divisor for divisor in wanted) and all(value % divisor for divisor in unwanted)

    def visit(place: _Place) -> tuple[list[tuple[Ranges, _Place]], bool]:
        state, carried, decimals, is_right = place
        moves: list[tuple[Ranges, _Place]] = []
        for target, ranges in numbers[state].moves.items():
            for code in (code for low, high in ranges for code in range(low, high + 1)):
                if chr(code) in "-.":
                    after = carried, 0 if chr(code) == "." else None, is_right
                elif decimals is not None and decimals >= places:
                    # Nothing divides a number that is finer than the divisors. The zeros end, since uniqueItems
                    # looks through them for a value that is new.
                    if wanted and (chr(code) != "0" or not is_right or decimals >= PLACES):
                        continue
                    after = 0, decimals + bool(wanted), is_right or chr(code) != "0"
                else:
                    value, said = carried + int(chr(code)), None if decimals is None else decimals + 1
                    after = value * 10 % modulus * (said != places), said, fits(value * 10 ** (places - (said or 0)))
                moves.append((((code, code),), (target, *after)))
        return moves, numbers[state].accepts and is_right

    start: _Place = 0, 0, None, False
    return explore(start, visit)


def _either(options: list[str]) -> str:
    return f"({'|'.join(options)})" if len(options) > 1 else options[0]


def _unsigned(first: int, last: int, places: int, endless: bool) -> list[str]:
    if first > last:
        return []
    low, high = str(first).zfill(places + 1), str(last).zfill(places + 1)
    if len(low) == len(high):
        return [_between(low, high, len(low) - places)]
    shortest, longest = len(low) - places, len(high) - places
    fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
    options = [_between(low, "9" * len(low), shortest)]
    if endless or longest - shortest > 1:
        options.append(rf"[1-9]\d{{{shortest},{'' if endless else longest - 2}}}{fraction}")
    return options if endless else [*options, _between("1".ljust(len(high), "0"), high, longest)]


def _between(low: str, high: str, whole: int) -> str:
    """Digit strings from `low` to `high`, with a point after `whole` digits. Zeros at the end may be left off."""
    if not low:
        return ""
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if (low, high) == (zeros + "0", nines + "9"):
        if whole < 0:
            return f"[0-9]{{0,{len(low)}}}"
        fraction = rf"(\.[0-9]{{1,{len(low) - whole}}})?" if len(low) > whole else ""
        return (f"[0-9]{{{whole}}}" if whole else "") + fraction

    if whole <= 0 and not high.strip("0"):
        return f"0{{0,{len(low)}}}" if whole else rf"(\.0{{1,{len(low)}}})?"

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
    body = _either([f"[{start}-{end}]{_between(a, b, whole - 1)}" for start, end, a, b in branches])
    if whole == 0:
        body = rf"\.{body}"
    return f"({body})?" if whole <= 0 and not low.strip("0") else body
