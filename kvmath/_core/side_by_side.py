"""Like results side by side."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import KvmathError, shown
from .export import Row, flat, jsonable
from .records import Record, printed_fields
from .tables import Table, Tabular, cell_text
from .unit_names import plain_digits
from .units import Quantity, measured


class Comparison(Tabular):
    """A column for each result, with ratios to the first. Get one from `compare`."""

    def __init__(self, results: Mapping[Any, Any]) -> None:
        self._results = dict(results)
        self._figures = {label: _figures(result) for label, result in results.items()}

    def to_rows(self) -> list[Row]:
        """A flat dict for each result, with its `label`. A quantity's key ends in its base unit."""
        return [
            {"label": jsonable(label)} | (result.to_rows()[0] if isinstance(result, Record) else flat(figures))
            for (label, result), figures in zip(self._results.items(), self._figures.values(), strict=True)
        ]

    def to_markdown(self) -> str:
        """The table and its notes, to paste into an issue or a page."""
        return self._tables()[0].markdown()

    def _tables(self) -> list[Table]:
        labels, (first, *others) = [cell_text(label) for label in self._results], self._figures.values()
        rows = [
            (name, first.get(name), *(_beside(figures.get(name), first.get(name)) for figures in others))
            for name in dict.fromkeys(name for figures in self._figures.values() for name in figures)
        ]
        noted: dict[str, list[str]] = {}
        for label, result in zip(labels, self._results.values(), strict=True):
            for note in () if isinstance(result, Quantity) else getattr(result, "notes", ()):
                noted.setdefault(note, []).append(label)
        notes = [note if whose == labels else f"{', '.join(whose)}: {note}" for note, whose in noted.items()]
        kind = type(next(iter(self._results.values()))).__name__
        return [Table(f"{kind}, with ratios to {labels[0]}", rows, ("", *labels), notes)]


def _figures(result: Any) -> dict[str, Any]:
    """The numbers, flags and words of a result."""
    if isinstance(result, Quantity):
        return {"value": Quantity(result.to_root_units())}
    if isinstance(result, Record):
        return printed_fields(result)
    fields = {name: value for name, value in result.to_dict().items() if value is not None}
    return {
        name: measured(value["value"], value["unit"]) if isinstance(value, dict) else value
        for name, value in fields.items()
        if ("unit" in value if isinstance(value, dict) else not isinstance(value, list))
    }


def _beside(value: Any, first: Any) -> str:
    ours, theirs = (getattr(figure, "magnitude", figure) for figure in (value, first))
    if all(isinstance(n, numbers.Real) and not isinstance(n, bool) and np.isfinite(float(n)) for n in (ours, theirs)):
        return f"{cell_text(value)} ({plain_digits(ours / theirs)}x)" if theirs else cell_text(value)
    return cell_text(value)


def _kind(result: Any) -> str:
    return str(result.dimensionality) if isinstance(result, Quantity) else type(result).__name__


def compare(results: Mapping[Any, Any]) -> Comparison:
    """Records of one kind, a plan's options or quantities, side by side under their labels, with ratios to the first.

    >>> from kvmath import ridge_point
    >>> compare({gpu: ridge_point(gpu) for gpu in ("h100", "h200")})
    Quantity, with ratios to h100
             h100        h200
      value  295 FLOP/B  206 FLOP/B (0.698x)
    """
    if not isinstance(results, Mapping) or not results:
        given = "none" if isinstance(results, Mapping) else f"a {type(results).__name__}"
        raise KvmathError(f"compare needs results under labels, as in {{'h100': one, 'h200': another}}, not {given}")
    first = next(iter(results.values()))
    for label, result in results.items():
        if not isinstance(result, Quantity) and not (hasattr(result, "explain") and hasattr(result, "to_dict")):
            raise KvmathError(f"{shown(label)}: needs a result, such as decode's, not a {type(result).__name__}")
        if _kind(result) != _kind(first):
            raise KvmathError(f"{shown(label)}: needs a result like the first, {_kind(first)}, not {_kind(result)}")
        if any(np.ndim(getattr(value, "magnitude", value)) for value in _figures(result).values()):
            raise KvmathError(f"{shown(label)}: needs one point, not a sweep; give each point its own label")
    return Comparison(results)
