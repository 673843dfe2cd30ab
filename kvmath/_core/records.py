"""Frozen results. A field is read from the call when asked for, so an unread breakdown costs nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt

from .calls import Call, Path, as_step, follow
from .derivation import Derivation, Detail, derive
from .errors import KvmathError
from .export import Row, column_name, jsonable
from .tables import Table, Tabular, cell_text
from .terms import Term
from .units import Quantity, measured, unit_text

Value = TypeVar("Value")

# What a field holds: one value, or an array of them if an argument was an array.
Ints: TypeAlias = int | npt.NDArray[np.int64]
Floats: TypeAlias = float | npt.NDArray[np.float64]
Bools: TypeAlias = bool | npt.NDArray[np.bool_]
Words: TypeAlias = str | npt.NDArray[np.str_]

_MOST_ROWS, _MOST_ROWS_SHOWN = 10**6, 200


class Field(Generic[Value]):
    """A number, flag or word of a record. `remark` is printed beside it; a field that does not apply is None."""

    def __init__(self, remark: str = "", *, kind: type = str, explained: bool = False, unit: str = "") -> None:
        self.remark, self.kind, self.explained, self.unit = remark, kind, explained, unit

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, record: Record | None, owner: type | None = None) -> Value:
        if record is None:
            return cast(Value, self)
        call, path = record._call, (*record._path, self.name)
        if (value := call.read(path)) is None:
            return cast(Value, None)
        if self.unit:
            return call.quantity(value, self.unit, _FieldOrigin(record, self.name))  # type: ignore[return-value]
        return cast(Value, value.astype(self.kind) if isinstance(value, np.ndarray) else self.kind(value))


class _WithUnit(Field[Value]):
    def __init__(self, unit: str, remark: str = "", *, explained: bool = True) -> None:
        super().__init__(remark, explained=explained, unit=unit)


Measured = _WithUnit[Quantity]
MaybeMeasured = _WithUnit[Quantity | None]  # None where it does not apply, or cannot be known


class Record(Tabular):
    __slots__ = ("_call", "_path")

    def __init__(self, call: Call, path: Path = ()) -> None:
        self._call, self._path = call, path

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed or left out."""
        return tuple(dict.fromkeys(self._notes()))

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON would hold them. A quantity is its `value` in the base `unit`."""
        return {name: jsonable(getattr(self, name)) for name in [*self._fields(), "notes"]}

    def to_rows(self) -> list[Row]:
        """Flat dicts for a table, one for each point, with the inputs. A quantity's key ends in its base unit."""
        if (points := math.prod(self._call.shape)) > _MOST_ROWS:
            raise KvmathError(f"{points:,} rows are beyond the limit of {_MOST_ROWS:,}; read the fields as arrays")
        columns = self._columns() | {"notes": " ".join(self.notes)}
        cells = (_each_point(v, self._call.shape) if np.ndim(v) else [jsonable(v)] * points for v in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]

    def explain(self, detail: Detail = "normal") -> Derivation:
        """The working: each step's name, its formula, the numbers put in and the result.

        `detail="brief"` gives the few lines for a whiteboard, and `"full"` goes down to the model's shapes.
        """
        traced = follow(self._call.trace(), self._path)
        sections = [*self._sections(traced)]
        results = [
            ("result" if sections else "", as_step(getattr(traced, name), name, field.unit))
            for name, field in self._fields().items()
            if field.explained and type(getattr(traced, name)) is Term
        ]
        return derive([*sections, *results], self._call.caveats(), detail, self._headline(traced))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        values = (getattr(self, name) for name in self._fields())
        return hash(tuple(tuple(np.ravel(getattr(value, "magnitude", value))[:8].tolist()) for value in values))

    def _title(self) -> str:
        return type(self).__name__

    def _notes(self) -> Iterator[str]:
        yield from ()

    def _sections(self, traced: Any) -> Iterator[tuple[str, Term]]:
        """Parts of the working to show first, each under a heading."""
        yield from ()

    def _headline(self, traced: Any) -> Iterator[Term]:
        """Lines that open a brief derivation."""
        yield from ()

    def _remark(self, field: Field[Any]) -> str:
        return field.remark

    def _printed(self) -> list[str]:
        return list(self._fields())

    def _columns(self) -> dict[str, Any]:
        """The inputs and the fields, each a value or an array."""
        columns = self._call.inputs()
        for name, field in self._fields().items():
            value = getattr(self, name)
            columns[column_name(name, field.unit)] = getattr(value, "magnitude", value)
        return columns

    @classmethod
    def _fields(cls) -> dict[str, Field[Any]]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).values())
        return {member.name: member for member in members if isinstance(member, Field)}

    def _tables(self) -> list[Table]:
        values = printed_fields(self)
        if self._call.shape and 0 < math.prod(self._call.shape) <= _MOST_ROWS_SHOWN:  # a sweep: a row for each point
            values = {name: n for name, n in self._call.numbers.items() if np.ndim(n)} | values
            columns = [_each_point(value, self._call.shape) for value in values.values()]
            remarks = {name: self._remark(field) for name, field in self._fields().items() if name in values}
            alike = {remark: [name for name in remarks if remarks[name] == remark] for remark in remarks.values()}
            key = " ".join(f"{', '.join(names)}: {remark}." for remark, names in alike.items() if remark)
            notes = [key, *self.notes] if key else self.notes
            return [Table(self._title(), list(zip(*columns, strict=True)), list(values), notes)]
        rows = [(name, value, self._remark(self._fields()[name])) for name, value in values.items()]
        return [Table(self._title(), rows, notes=self.notes)]


def _each_point(value: Any, shape: tuple[int, ...]) -> list[Any]:
    if isinstance(value, Quantity):
        return [measured(number, unit_text(value)) for number in _each_point(value.magnitude, shape)]
    points: list[Any] = np.broadcast_to(value, shape).ravel().tolist()
    return points


def call_of(record: Record) -> Call:
    """What a record was made from, for the layers that build on records."""
    return record._call


def printed_fields(record: Record) -> dict[str, Any]:
    """Those that its table shows."""
    return {name: value for name in record._printed() if (value := getattr(record, name)) is not None}


def inputs_text(numbers: Mapping[str, object]) -> str:
    """Such as `context 8,192, batch 1 to 32`."""

    def text(number: Any) -> str:
        swept = np.size(number) > 1
        return f"{cell_text(np.min(number))} to {cell_text(np.max(number))}" if swept else cell_text(number)

    return ", ".join(f"{name.replace('_', ' ')} {text(number)}" for name, number in numbers.items())


class _FieldOrigin(NamedTuple):
    record: Record
    name: str

    def roots(self) -> list[tuple[str, Term]]:
        traced = follow(self.record._call.trace(), self.record._path)
        root = as_step(getattr(traced, self.name), self.name, self.record._fields()[self.name].unit)
        used = set(root.walk())
        sections = [(heading, term) for heading, term in self.record._sections(traced) if term in used]
        return [*sections, ("result" if sections else "", root)]

    def caveats(self) -> list[str]:
        return self.record._call.caveats()

    def headline(self) -> Iterator[Term]:
        if self.name == next(iter(self.record._fields())):  # the figure that the record is about
            yield from self.record._headline(follow(self.record._call.trace(), self.record._path))
