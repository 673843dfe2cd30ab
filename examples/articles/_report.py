"""Published figures beside kvmath's, shared by the scripts in this folder."""

import math
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import kvmath as km

Value = km.Quantity | float
WIDTH = 120
BY_HAND_TOLERANCE = 2e-4  # arithmetic by hand leaves out small terms, such as norms and activations


@dataclass(frozen=True)
class Figure:
    label: str
    printed: str
    ours: str
    kind: Literal["derived", "estimated", "input", "quoted"]
    check: str = ""
    holds: bool = True
    note: str = ""

    @property
    def verdict(self) -> str:
        if not self.holds:
            return f"{self.kind}: DRIFTED"
        return f"{self.kind}: {self.check}" if self.check else self.kind

    @property
    def cells(self) -> tuple[str, str, str, str]:
        return self.label, self.printed, self.ours, self.verdict


@dataclass
class Report:
    """One source's figures, with the prose and tables between them."""

    source: str
    title: str
    url: str = ""
    parts: list[Figure | str] = field(default_factory=list)

    @property
    def figures(self) -> list[Figure]:
        return [part for part in self.parts if isinstance(part, Figure)]

    def derived(
        self, label: str, printed: str, ours: Value, *, read_as: str = "", within: float = 0, note: str = ""
    ) -> None:
        """Ours must round to the printed digits, or lie `within` a share of them. `read_as` spells out loose text."""
        target = read_as or printed
        if within:
            holds, check = abs(_in_unit_of(ours, target) / _number(target) - 1) <= within, f"within {within:.0%}"
        else:
            holds, check = km.matches(ours, target), "matches"
        self.parts.append(Figure(label, printed, _like(ours, target), "derived", check, holds, note))

    def corrected(self, label: str, printed: str, ours: Value, *, by_hand: float, why: str, read_as: str = "") -> None:
        """Ours must differ from the printed figure and equal `by_hand`, which is in the printed unit."""
        target = read_as or printed
        holds = _agrees(ours, target, by_hand) and not km.matches(ours, target)
        self.parts.append(Figure(label, printed, _like(ours, target), "derived", "corrected", holds, why))

    def worked(self, label: str, ours: Value, unit: str = "", *, by_hand: float, note: str = "") -> None:
        """A figure that the source does not print. Ours must equal `by_hand`, which is in `unit`."""
        target = f"1 {unit}".strip()
        holds = _agrees(ours, target, by_hand)
        self.parts.append(Figure(label, "-", _like(ours, target), "derived", "equals by hand", holds, note))

    def claim(self, label: str, printed: str, ours: str, *, note: str = "") -> None:
        """A statement in words, which ours must repeat."""
        self.parts.append(Figure(label, printed, ours, "derived", "matches", ours == printed, note))

    def estimated(self, label: str, printed: str, ours: Value, *, within: float, read_as: str = "") -> None:
        """A measurement that an estimate, fitted to nothing in the source, must come `within` a share of."""
        target = read_as or printed
        holds = abs(_in_unit_of(ours, target) / _number(target) - 1) <= within
        self.parts.append(Figure(label, printed, _like(ours, target), "estimated", f"within {within:.0%}", holds))

    def input(
        self, label: str, printed: str, ours: str = "-", *, consistent: bool | None = None, note: str = ""
    ) -> None:
        """A measurement or a datasheet figure, used as given or checked against a bound."""
        check, holds = ("", True) if consistent is None else ("consistent", bool(consistent))
        self.parts.append(Figure(label, printed, ours, "input", check, holds, note))

    def quoted(self, label: str, printed: str) -> None:
        """A benchmark or simulation result, which no formula gives."""
        self.parts.append(Figure(label, printed, "-", "quoted"))

    def section(self, heading: str) -> None:
        self.parts.append(f"{heading}\n{'-' * len(heading)}")

    def say(self, text: str) -> None:
        self.parts.append(textwrap.fill(text, WIDTH))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [header, *([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows)]
        self.parts.append("\n".join(_line(row, _widths(cells)) for row in cells))

    def __str__(self) -> str:
        header = "figure", "printed", "ours", "kind"
        widths = _widths([header, *(figure.cells for figure in self.figures)])
        lines = [self.title, "=" * len(self.title), *filter(None, [self.url])]
        for before, part in zip(["", *self.parts], self.parts, strict=False):
            if isinstance(part, str):
                lines += ["", part]
                continue
            if isinstance(before, str):
                lines += ["", _line(header, widths)]
            lines.append(_line(part.cells, widths))
            lines += textwrap.wrap(part.note, WIDTH, initial_indent="    ^ ", subsequent_indent="      ")
        return "\n".join(lines)

    def finish(self) -> None:
        """Print the report, and exit with status 1 if any check failed."""
        print(self)
        if drifted := [figure for figure in self.figures if not figure.holds]:
            sys.exit("\n".join(f"Drifted: {f.label}: printed {f.printed}, ours {f.ours}" for f in drifted))
        print(f"\nAll {sum(bool(figure.check) for figure in self.figures)} checks hold.")


def ratio(top: km.Quantity, bottom: km.Quantity) -> float:
    return float((top / bottom).to("").magnitude)


def _split(printed: str) -> tuple[str, str]:
    digits, unit = re.split(r"(?<=\d)(?: |(?=[x%]?$))", printed, maxsplit=1)
    return digits.replace(",", ""), unit


def _number(printed: str) -> float:
    return float(_split(printed)[0])


def _in_unit_of(ours: Value, printed: str) -> float:
    unit = _split(printed)[1]
    if isinstance(ours, km.Quantity):
        return float(ours.to(unit).magnitude)
    return 100 * ours if unit == "%" else ours


def _agrees(ours: Value, printed: str, by_hand: float) -> bool:
    if isinstance(ours, int):
        return ours == by_hand
    return math.isclose(_in_unit_of(ours, printed), by_hand, rel_tol=BY_HAND_TOLERANCE)


def _like(ours: Value, printed: str) -> str:
    """Ours in the printed unit, to at least four digits and one more than was printed."""
    digits, unit = _split(printed)
    number = _in_unit_of(ours, printed)
    significant = max(4, 1 + len(digits.split("e")[0].replace(".", "").lstrip("0")))
    if isinstance(ours, int) or (1000 <= number < 1e12 and "." not in digits):
        text = f"{number:,.0f}"
    else:
        if f"{number:.{significant - 1}e}".split("e")[0].endswith("5"):  # do not leave it looking like a tie
            significant += 1
        text = f"{number:,.{significant}g}".replace("e+", "e")
    return text + (unit if unit in ("", "x", "%") else f" {unit}")


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return ("  " + "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))).rstrip()
