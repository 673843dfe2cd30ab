"""Print a command's results as tables, as JSON or as CSV."""

import csv
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from typer import style

from .._core.columns import terminal_width
from .._core.derivation import Detail
from .._core.errors import printable
from .._core.export import Row, jsonable
from .._core.tables import Table, Tabular, lines_of, tables_of

_STARTS_A_FORMULA = ("=", "+", "-", "@")


class Output(NamedTuple):
    """How the user asked for results."""

    as_json: bool = False
    as_csv: bool = False
    detail: Detail | None = None  # of the working, if any is wanted

    def show(
        self,
        parts: Sequence[Tabular | Table],
        data: Mapping[str, Any],
        explained: Sequence[Any] = (),
        rows: Callable[[], list[Row]] = list,
    ) -> None:
        """`parts` is for people, `data` for `--json` and `rows` for `--csv`. `explained` has the working."""
        working = [result.explain(self.detail) for result in explained] if self.detail else []
        if self.as_csv:
            _print_csv(rows())
        elif self.as_json:
            explanation = {"explanation": "\n\n".join(working)} if working else {}
            print(json.dumps(jsonable({**data, **explanation}), indent=2))
        else:
            for text, look in lines_of([table for part in parts for table in tables_of(part)], terminal_width()):
                print(style(text, bold=look == "bold", dim=look == "dim") if look and sys.stdout.isatty() else text)
            for derivation in working:
                print(f"\n{derivation!r}")


def _print_csv(rows: list[Row]) -> None:
    writer = csv.DictWriter(sys.stdout, list({name: None for row in rows for name in row}), lineterminator="\n")
    if rows:
        writer.writeheader()
    writer.writerows(
        {name: _as_text(cell) if isinstance(cell, str) else cell for name, cell in r.items()} for r in rows
    )


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = "\n".join(map(printable, cell.split("\n")))
    return f"'{text}" if text.lstrip().startswith(_STARTS_A_FORMULA) else text
