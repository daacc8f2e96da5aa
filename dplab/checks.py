"""Checks of users' arguments, so that every refusal names the value and the remedy."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real


def whole_number(name: str, value: object, *, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a whole number; pass an int of at least {least}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name}={value!r} is out of range; pass an int from {least} to {most:,}.")
    return int(value)


def amount(name: str, value: object, unit: str, *, zero: bool = False) -> float:
    """A finite number above zero, or from zero if `zero`."""
    wanted = f"pass a finite number of {unit}, {'0 or more' if zero else 'above 0'}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number; {wanted}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero):
        raise ValueError(f"{name}={value!r} is out of range; {wanted}.")
    return number


def unknown(what: str, value: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among `choices`."""
    names = list(choices)
    close = difflib.get_close_matches(str(value), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {value!r}.{guess} Choose from: {', '.join(names)}."


def one_of(what: str, value: object, choices: Iterable[str]) -> str:
    names = list(choices)
    if not isinstance(value, str) or value not in names:
        raise ValueError(unknown(what, value, names))
    return value
