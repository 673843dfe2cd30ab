"""Quantities, on a private pint registry in which byte, FLOP, token, second and joule are true dimensions."""

from __future__ import annotations

import copy
import functools
import re
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pint
from pint.facets.plain import ScaleConverter, UnitDefinition

from .arithmetic import Arithmetic, Literal, Origin
from .derivation import Derivation, Detail, derive
from .errors import KvmathError, shown
from .numerals import Numeral, as_number, read_numeral
from .terms import leaving_free
from .unit_names import DIMENSIONS, UNITS, best_prefix, plain_digits, read_unit

if TYPE_CHECKING:
    import sympy

_WHOLE_UNITS = ("B", "byte", "bytes", "B/token", "token", "tokens")  # 1,024 of these cannot mean 1.024


_UFUNCS = {np.add: "+", np.subtract: "-", np.multiply: "*", np.true_divide: "/", np.floor_divide: "floor"}


def _not_text(operand: Any) -> Any:
    """pint would take text for a number, and a size in bytes times text is that text billions of times."""
    if isinstance(operand, str):
        raise KvmathError(f"arithmetic takes quantities and numbers, not text; write Quantity({shown(operand)})")
    return operand


def _keeping_working(kind: str, method: str, reflected: bool = False) -> Any:
    """pint's operator, with a note of what it did."""
    pints = getattr(pint.Quantity, method)

    def operator(self: Quantity, other: Any) -> Any:
        result = pints(self, _not_text(other))
        return _worked(result, kind, other, self) if reflected else _worked(result, kind, self, other)

    return operator


def _operators(kind: str, name: str) -> tuple[Any, Any]:
    return _keeping_working(kind, f"__{name}__"), _keeping_working(kind, f"__r{name}__", reflected=True)


class Unit(pint.Unit):
    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_unit, (dict(self._units),)


class Quantity(pint.Quantity):  # type: ignore[type-arg]
    """A pint quantity that reads text as people type it, and can show where it came from.

    Results are in base units and print under a prefix that suits them; `.to()` fixes the unit.

    >>> Quantity("3,35 TB/s").to("GB/s")
    3,350 GB/s
    """

    _origin: Origin | None = None
    _unit_was_chosen = False

    def __new__(cls, value: Any, units: Any = None) -> Quantity:
        if units is None and isinstance(value, str):
            numeral, symbols = read_measure(value)
            return cls(as_number(numeral.value), "/".join(symbols)).to("/".join(symbols))
        if isinstance(value, pint.Quantity) and not isinstance(value, Quantity):
            ours = cls(value.magnitude, _REGISTRY.dimensionless)
            for name, power in value.unit_items():
                ours = ours * cls(1, read_unit(name)[0]) ** power
            value = cls(ours.magnitude, ours.units)
        try:
            return cast(Quantity, super().__new__(cls, value, units))
        except (pint.UndefinedUnitError, TypeError):
            raise KvmathError(f"{shown(value)} with unit {shown(units)} is not a quantity such as '80 GB'") from None

    def explain(self, detail: Detail = "normal") -> Derivation:
        """The working: each step's name, its formula, the numbers put in and the result.

        `detail="brief"` gives the few lines for a whiteboard, and `"full"` goes down to the model's shapes.
        """
        origin = self._derived_from()
        return derive(origin.roots(), origin.caveats(), detail, getattr(origin, "headline", tuple)())

    def formula(self, *free: str) -> sympy.Expr:
        """This result in base units, as a sympy expression in the named symbols.

        A name is an argument, a layout degree (`tp`, `pcp`, `dcp`, `dp`) or any other that `explain()` prints. With
        none named, every argument is a symbol and so are the model's shapes.
        """
        from .algebra import to_sympy

        for name in free:
            if not isinstance(name, str):
                raise KvmathError(f"formula takes each name as text, such as 'context', not {shown(name)}")
        with leaving_free(free) as degrees:
            return to_sympy(self._derived_from().roots()[-1][1], degrees)

    def _derived_from(self) -> Origin:
        if self._origin is None:
            raise KvmathError(f"{self} has no derivation: results keep theirs through .to() and arithmetic")
        return self._origin

    def to(self, other: Any = None, *contexts: Any, **options: Any) -> Quantity:
        try:
            converted = super().to(other, *contexts, **options)
        except pint.UndefinedUnitError:  # our own reader knows more spellings, and words the error
            converted = super().to("/".join(read_unit(other)))
        except pint.DimensionalityError as error:
            if (self * measured(1, "token")).is_compatible_with(other):
                error.extra_msg = f"; this is for one token, so write '{other}/token'"
            raise
        converted._origin, converted._unit_was_chosen = self._origin, True
        return converted

    def ito(self, other: Any = None, *contexts: Any, **options: Any) -> None:
        vars(self).update(vars(self.to(other, *contexts, **options)))

    def to_base_units(self) -> Quantity:
        converted = cast(Quantity, super().to_base_units())
        converted._origin = self._origin
        return converted

    if not TYPE_CHECKING:  # mypy keeps pint's signatures
        __add__, __radd__ = _operators("+", "add")
        __sub__, __rsub__ = _operators("-", "sub")
        __mul__, __rmul__ = _operators("*", "mul")
        __truediv__, __rtruediv__ = _operators("/", "truediv")
        __floordiv__, __rfloordiv__ = _operators("floor", "floordiv")
        __pow__ = _keeping_working("^", "__pow__")

        def compare(self, other, op):
            return super().compare(_not_text(other), op)

        def __neg__(self):
            return _worked(super().__neg__(), "*", -1, self)

        def __abs__(self):
            return _worked(super().__abs__(), "max", self, -self)

        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            """A numpy number on the left of an operator comes here."""
            result = super().__array_ufunc__(ufunc, method, *inputs, **options)
            return _worked(result, _UFUNCS[ufunc], *inputs) if ufunc in _UFUNCS and method == "__call__" else result

    def _new_instead(self, other: Any) -> Any:
        """Make `x *= 2` build a new quantity, so that no derivation outlives its value."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _new_instead

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_origin": self._origin, "_unit_was_chosen": self._unit_was_chosen}
        return Quantity, (self.magnitude, self.units), state

    def __copy__(self) -> Quantity:
        return self._with_magnitude(copy.copy(self.magnitude))

    def __deepcopy__(self, memo: Any) -> Quantity:
        return self._with_magnitude(copy.deepcopy(self.magnitude, memo))

    def _with_magnitude(self, magnitude: Any) -> Quantity:
        twin = object.__new__(Quantity)
        vars(twin).update(vars(self), _magnitude=magnitude)
        return twin

    def _as_printed(self) -> tuple[Any, str, int]:
        """The magnitude in the unit that it prints with, that unit, and how many digits to show."""
        symbols = [name for name, _ in self.unit_items()]
        if not self._unit_was_chosen and len(symbols) > 1 and not DIMENSIONS.keys() >= set(symbols):
            return Quantity(self.to_root_units())._as_printed()  # such as GiB*s/GB, from dividing a size by a rate
        unit, numbers = unit_text(self), self.magnitude
        first, slash, rest = unit.partition("/")
        rescale = not self._unit_was_chosen and (DIMENSIONS.keys() >= set(symbols) or unit == "W")
        if rescale and np.size(numbers) and first in UNITS:
            first = best_prefix(float(np.max(np.abs(numbers))), unit)
            numbers = numbers / float(UNITS[first].size)
        return numbers, f"{first.removeprefix('1')}{slash}{rest}", 3 if rescale or np.ndim(numbers) else 4

    def _written(self, spec: str = "") -> str:
        numbers, unit, digits = self._as_printed()

        def text(number: Any) -> str:
            return format(float(number), spec) if spec else plain_digits(float(number), digits)

        if np.ndim(numbers):
            return f"{np.array2string(numbers, threshold=12, formatter={'all': text})} {unit}".rstrip()
        return f"{text(numbers)} {unit}".rstrip()

    def __repr__(self) -> str:
        return self._written()

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        """A numeric format applies to the number as it prints: `.1f` gives 10.0 GiB. `d` gives the magnitude."""
        if not spec or re.fullmatch(r".?[<>^]\d+", spec):
            return format(repr(self), spec)
        if np.ndim(self.magnitude) == 0 and spec.endswith("%") and self.dimensionless:
            return format(float(self), spec)
        if np.ndim(self.magnitude) == 0 and re.fullmatch(r"[-+ ,\d<>^]*d", spec):
            return f"{self.magnitude:{spec}} {unit_text(self)}".strip()
        return self._written(spec) if re.fullmatch(r"[-+ ,._\d<>^]*[efgEFG]?", spec) else super().__format__(spec)

    # pint's notebook views would print the raw magnitude in base units.
    _repr_html_ = _repr_latex_ = None  # type: ignore[assignment]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def origin_of(value: object) -> Origin | None:
    """Where a quantity came from, if that was kept."""
    origin = value._origin if isinstance(value, Quantity) else None
    return None if isinstance(origin, Arithmetic) and not origin.operands else origin


def _worked(result: Any, kind: str, left: Any, right: Any) -> Any:
    if isinstance(result, Quantity):
        first, second = _operand(left), _operand(right)
        if kind == "+" and type(left) is int and left == 0:  # the start of a sum
            result._origin = right._origin
        elif first is not None and second is not None:
            result._origin = Arithmetic.of(kind, first, second, _in_base_units(result._units)[1])
    return result


def _operand(value: Any) -> Origin | Literal | None:
    """None for what no working could hold, such as an empty array."""
    scale, unit = 1.0, ""
    if isinstance(value, Unit):
        value = Quantity(1, value)
    if isinstance(value, Quantity):
        if value._origin is not None:
            return value._origin
        value, (scale, unit) = value._magnitude, _in_base_units(value._units)
    if isinstance(value, int | float):
        return Literal(value * scale, unit, False)
    points = np.asarray(value)
    if not points.size or not isinstance(points.item(0), Real):
        return None
    return Literal(float(points.item(0)) * scale, unit, points.ndim > 0)


@functools.lru_cache(1024)
def _in_base_units(units: Any) -> tuple[float, str]:
    one = Quantity(Quantity(1, units).to_root_units())
    return one.magnitude, unit_text(one)


def powers_of(quantity: Quantity) -> list[tuple[str, Any]]:
    return list(quantity.unit_items())


def unit_text(quantity: Quantity) -> str:
    powers = [(name + (f"^{abs(n):g}" if abs(n) != 1 else ""), n) for name, n in powers_of(quantity)]
    above, below = [text for text, n in powers if n > 0], [text for text, n in powers if n < 0]
    return "/".join(["*".join(above) or ("1" if below else ""), *below])


def _bounded(text: str) -> str:
    """Keep from pint's expression parser what it would take forever over, such as 9**9**9."""
    if len(text) > 100 or re.search(r"[0-9()]", re.sub(r"^1 */|(?<=[a-zA-Z]) *(\*\*|\^) *-?[0-9]\b", "", text)):
        raise KvmathError(f"{shown(text)} is not a unit such as GiB, TB/s or ms")
    return text


def _build_registry() -> Any:
    registry: Any = pint.UnitRegistry(None, preprocessors=[_bounded])
    registry.Quantity, registry.Unit = Quantity, Unit
    Quantity._REGISTRY = Unit._REGISTRY = registry

    def define(symbol: str, size: float, powers: dict[str, int], *aliases: str) -> None:
        # Definitions as text would go through pint's tokenizer, which slows every start.
        registry.define(UnitDefinition(symbol, None, aliases, ScaleConverter(size), registry.UnitsContainer(powers)))

    for symbol, (size, base, long_name) in UNITS.items():
        aliases = [long_name] + ["\N{MICRO SIGN}s"] * (symbol == "us")
        powers = {"J": 1, "s": -1} if base == "W" else {f"[{DIMENSIONS[base]}]" if symbol == base else base: 1}
        define(symbol, as_number(size), powers, *aliases)
    for rate, amount in {"GFLOPS": "GFLOP", "TFLOPS": "TFLOP", "PFLOPS": "PFLOP", "Gbps": "Gb"}.items():
        define(rate, 1, {amount: 1, "s": -1})
    define("percent", 0.01, {})
    return registry


_REGISTRY = _build_registry()


def _unpickle_unit(powers: dict[str, int]) -> Unit:
    return Unit(_REGISTRY.UnitsContainer(powers))


def read_measure(text: str) -> tuple[Numeral, tuple[str, ...]]:
    """The number and the unit symbols in text such as `3.35 TB/s`."""
    numeral = read_numeral(text, whole_suffixes=_WHOLE_UNITS)
    if not numeral.suffix:
        raise KvmathError(f"{shown(text)} has no unit; write it as in '80 GB', '3.35 TB/s' or '30 ms'")
    if (prefix := numeral.suffix.upper()) in ("M", "G", "T"):
        number = text.strip()[:-1].strip()
        raise KvmathError(
            f"{shown(text)} has a prefix and no unit; write '{number} {prefix}b/s' for a network's bits, "
            f"'{number} {prefix}B/s' for bytes a second, or '{number} {prefix}B' for a size"
            + (f"; a time is '{number} ms' or '{number} min'" if numeral.suffix == "m" else "")
        )
    return numeral, read_unit(numeral.suffix)


@functools.cache
def _parsed(unit: str) -> Any:
    return Unit(unit)._units


def measured(value: Any, unit: str, origin: Origin | None = None) -> Quantity:
    """Wrap a number in base units. This skips pint's constructor, which would take a third of a decode call."""
    quantity = object.__new__(Quantity)
    quantity._magnitude, quantity._units, quantity._origin = value, _parsed(unit), origin
    return quantity
