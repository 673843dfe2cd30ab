"""Compare a result with a printed figure, or find the input at which it reaches a limit."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import pint

from .arguments import Measure, naming, single, whole
from .errors import KvmathError, shown
from .numerals import read_numeral
from .search import largest
from .units import Quantity, read_measure, unit_text

_PROBES = 16
_BARE_SUFFIXES: dict[str, int | Fraction] = {"": 1, "x": 1, "×": 1, "%": Fraction(1, 100)}


def matches(quantity: Measure | float, printed: str) -> bool:
    """Whether a result rounds to a printed figure. Every digit counts, so write 3.7e2 for "about 370".

    A plain number matches a figure with no unit, a ratio (`8.7x`) or a percentage.

    >>> from kvmath import Quantity
    >>> matches(Quantity("2.684 ms"), "2.7 ms"), matches(Quantity("2.684 ms"), "2.70 ms"), matches(0.118, "12%")
    (True, False, True)
    """
    if not isinstance(printed, str):
        raise KvmathError(f"printed: needs text, which says how many digits count, not {shown(printed)}")
    ours = _without_empty_unit(Quantity(quantity) if isinstance(quantity, str | pint.Quantity) else quantity)
    with naming("printed"):
        if isinstance(ours, Quantity):
            numeral, symbols = read_measure(printed)
            if ours.is_compatible_with("/".join((*symbols, "token"))):  # "320 KiB", said of one token
                symbols = (*symbols, "token")
            if not ours.is_compatible_with("/".join(symbols)):
                raise KvmathError(f"{shown(printed)} does not have the dimension of {ours}")
            ours, scale = ours.to("/".join(symbols)).magnitude, Fraction(1)
        else:
            numeral = read_numeral(printed, whole_suffixes=("",) if isinstance(ours, int) else ())
            if numeral.suffix not in _BARE_SUFFIXES:
                raise KvmathError(f"{shown(printed)} has a unit, but {shown(ours)} has none")
            scale = Fraction(_BARE_SUFFIXES[numeral.suffix])
    if not isinstance(ours, numbers.Real) or not math.isfinite(ours):
        raise KvmathError(f"quantity: needs one finite value, not {shown(quantity)}")
    return abs(Fraction(str(ours)) / scale - numeral.value) <= numeral.last_place / 2


def _without_empty_unit(value: Any) -> Any:
    return value.to("").magnitude if isinstance(value, Quantity) and value.dimensionless else value


def solve(function: Callable[[int], Any], limit: Measure | float, *, upper: int = 2**40) -> int | None:
    """The largest n >= 1 for which a rising `function(n)` stays within `limit`: 0 if none does, None if all do.

    It bisects over whole numbers up to `upper`, so `max`, `min` and `ceil` are no obstacle. A falling function
    is refused.

    >>> from kvmath import kv_cache
    >>> solve(lambda n: kv_cache("llama-3.1-70b", context=n).total, "10 GiB")
    32768
    """
    if not callable(function):
        raise KvmathError(f"function: needs a function of one whole number, not {shown(function)}")
    bound = _without_empty_unit(Quantity(limit) if isinstance(limit, str | pint.Quantity) else limit)
    seen: dict[int, float] = {}

    def within(n: int) -> bool:
        value = _without_empty_unit(function(n))
        if isinstance(value, Quantity):
            unit = unit_text(Quantity(value.to_root_units()))
            seen[n], most = single("function", value, unit, zero=True), single("limit", bound, unit, zero=True)
        elif _comparable(value) and _comparable(bound):
            seen[n], most = value, bound
        else:
            raise KvmathError(
                f"the function gives {shown(value)}, which cannot be compared with the limit {shown(limit)}"
            )
        return bool(seen[n] <= most)

    upper = whole("upper", upper)
    found = largest(within, upper)
    if found in (0, upper):  # the limit was never crossed, which is also what a falling function looks like
        _probe(within, upper)
        _refuse_if_falling(seen)
    return None if found == upper else found


def _comparable(value: object) -> bool:
    return isinstance(value, numbers.Real) and value == value


def _probe(within: Callable[[int], bool], upper: int) -> None:
    """Try a spread of inputs, for as far as the function takes them."""
    with contextlib.suppress(ValueError, LookupError, OverflowError):
        for n in (2**power for power in range(1, _PROBES + 1) if 2**power <= upper):
            within(n)


def _refuse_if_falling(values: dict[int, float]) -> None:
    """A sawtooth or a rounding error may dip, so a function falls only if it ends below where it starts."""
    first, last = values[1], values[max(values)]
    if last < first - abs(first) * 1e-9:
        raise KvmathError(
            f"function: needs one that rises with n, but this falls from {first:.4g} at 1 to {last:.4g} at "
            f"{max(values):,}; solve for its reciprocal, such as a time in place of a rate"
        )
