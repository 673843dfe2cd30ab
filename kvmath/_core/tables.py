"""A small table that shows in a REPL, in Jupyter and through rich. Cells are always text, never markup."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .columns import Line, laid_out, terminal_width, wrapped
from .errors import printable, suggestion
from .unit_names import plain_digits

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult
    from rich.segment import Segment


class Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[object]] = ()
    header: Sequence[str] = ()
    notes: Sequence[str] = ()
    commands: Sequence[str] = ()  # lines to be pasted, which are never wrapped

    def lines(self, width: int) -> list[Line]:
        rows = [[cell_text(cell) for cell in row] for row in self.rows]
        grid = laid_out(list(zip(self.header or [""] * len(rows[0]), *rows, strict=True)), width) if rows else []
        return [
            *((line, "bold") for line in wrapped(printable(self.title), width)),
            *grid,
            *((f"  {printable(command)}", "") for command in self.commands),
            *((line, "dim") for note in self.notes for line in wrapped(printable(note), width, "  * ", "    ")),
        ]

    def html(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(cell_text(cell))}</{tag}>' for cell in cells)
            return f"<tr>{''.join(items)}</tr>" if cells else ""

        body = row(self.header, "th") + "".join(row(cells, "td") for cells in self.rows)
        commands = "".join(f"<pre>{html.escape(command)}</pre>" for command in self.commands)
        notes = "".join(f"<div><small>{html.escape(note)}</small></div>" for note in self.notes)
        return f"<div><b>{html.escape(self.title)}</b><table>{body}</table>{commands}{notes}</div>"

    def markdown(self) -> str:
        rows = [[escaped(cell_text(cell)) for cell in row] for row in (self.header, *self.rows)]
        rows.insert(1, ["---"] * len(self.header))
        grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        notes = "\n".join(f"- {escaped(printable(note))}" for note in self.notes)
        return "\n\n".join(filter(None, (f"**{escaped(self.title)}**", grid, notes)))


class Tabular:
    """Something that prints as tables."""

    __slots__ = ()

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    if not TYPE_CHECKING:  # so that mypy still knows a misspelt field

        def __getattr__(self, name):
            if name.startswith("_") or hasattr(type(self), name):  # a protocol's probe, or a property that failed
                return object.__getattribute__(self, name)
            ours = [vars(kind) for kind in type(self).__mro__ if kind.__module__.startswith("kvmath")]
            known = [key for keys in (*ours, getattr(self, "__dict__", ())) for key in keys]
            fields = dict.fromkeys(key for key in known if not key.startswith(("_", "model_")))
            raise AttributeError(f"{type(self).__name__} has no {name!r}; {suggestion(name, fields)}")

    def __repr__(self) -> str:
        return "\n".join(text for text, _ in lines_of(self._tables(), terminal_width()))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return _styled(self._tables(), options.max_width)


def lines_of(tables: Sequence[Table], width: int) -> list[Line]:
    return [line for table in tables for line in (("", ""), *table.lines(width))][1:]


def _styled(tables: Sequence[Table], width: int) -> list[Segment]:
    """For rich. A repr does not load it."""
    from rich.segment import Segment
    from rich.style import Style

    return [Segment(f"{text}\n", Style.parse(style)) for text, style in lines_of(tables, width)]


def tables_of(thing: Tabular | Table) -> list[Table]:
    return [thing] if isinstance(thing, Table) else thing._tables()


def escaped(text: str) -> str:
    """For Markdown."""
    return re.sub(r"([\\`*_\[\]<>$#|!&~])", r"\\\1", text)


def cell_text(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | float | np.number):
        return plain_digits(float(value))
    if isinstance(value, np.ndarray):
        value = np.array2string(value, threshold=12, formatter={"all": cell_text})
    return "" if value is None else printable(str(value).replace("\n", ""))
