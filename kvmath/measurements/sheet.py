"""A CSV table as people save it. Its separator and decimal mark are settled once, and no row is dropped in silence."""

import contextlib
import csv
import re
from collections.abc import Callable, Collection, Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import KvmathError, shown
from .._core.progress import progress

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 1000  # lines
_RULE = re.compile(r"[\s:=-]*")  # a cell of an empty row, or of the line under a Markdown table's header
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$)")  # not a spreadsheet's error, such as #DIV/0!

# Patterns for a column's cells, joined one a line. A number such as 1.250 is in doubt: 1.25, or 1250?
_GAPS = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # thousands marks that are never a decimal mark
_IN_DOUBT = r"[1-9]\d{0,2}[.,]\d{3}(?![\d.,eE])"
_SHOWS_MARK = {
    ".": re.compile(rf"^(?!{_IN_DOUBT})(?:[\d,{_GAPS}]*\.\d+|\d+(?:,\d{{3}}){{2,}})(?![\d.,])", re.MULTILINE),
    ",": re.compile(rf"^(?!{_IN_DOUBT})(?:[\d.{_GAPS}]*,\d+|\d+(?:\.\d{{3}}){{2,}})(?![\d.,])", re.MULTILINE),
}
_WHOLE_WITH_A_POINT = re.compile(r"^[1-9]\d{0,2}\.(?!000)\d{3}$", re.MULTILINE)

_DATES = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")


class Sheet(NamedTuple):
    path: Path
    separator: str
    headings: list[str]  # as `column_name` gives them, the unknown ones too
    columns: dict[str, list[Any]]  # the cells under each known heading
    lines: list[int]  # of each row
    notes: list[str]

    def error(self, row: int, problem: str) -> KvmathError:
        return KvmathError(f"{self.path}, line {self.lines[row]}: {problem}")

    def with_plain_numbers(
        self, reals: Collection[str], wholes: Collection[str], small: Collection[str] = ()
    ) -> "Sheet":
        """The named columns with a decimal point and no thousands marks, going by the cells that leave no doubt.

        The `small` ones seldom reach a thousand, so failing all else, a point in one of them is a decimal point.
        """
        texts = {name: "\n".join(cells) for name, cells in self.columns.items() if name in (*reals, *wholes)}
        marks = {mark for mark, shows in _SHOWS_MARK.items() for t in texts.values() if mark in t and shows.search(t)}
        european = self.separator != ","  # or it may be
        if european and any(_WHOLE_WITH_A_POINT.search(texts.get(name, "")) for name in wholes):
            marks.add(",")
        pointed = not european or any("." in texts.get(name, "") for name in small)
        if not marks and pointed and not any("," in texts.get(name, "") for name in reals):
            marks = {"."}

        columns = dict(self.columns)
        for name, text in texts.items():
            if len(marks) == 1:
                if (plain := _plain(text, decimal=min(marks))) != text:
                    columns[name] = plain.split("\n")
            elif doubt := re.search(f"^{_IN_DOUBT}" if name in reals else r"^[1-9]\d{0,2}\.\d{3}$", text, re.MULTILINE):
                readings = f"{re.sub('[.,]', '', doubt[0])} or {doubt[0]}0"
                problem = f"{shown(doubt[0])} is ambiguous, as the table keeps to no decimal mark; write {readings}"
                raise self.error(text.count("\n", 0, doubt.start()), f"{name}: {problem}")
        return self._replace(columns=columns)

    def seconds_from_first(self, name: str) -> list[float]:
        """A column of dates with times of day."""
        cells = [str(cell) for cell in self.columns[name]]
        advice = "write it as 2026-01-31 18:17:03.5, with a time zone in every row or in none"
        if not re.match(r"\d{4}-\d\d-\d\d", cells[0]):
            days, _, clocks = zip(*(cell.rpartition(" ") for cell in cells), strict=True)
            if not (dates := _dates(set(days))):
                raise self.error(0, f"{name}: the day and month of {shown(cells[0])} are unclear; {advice}")
            clocks = tuple(f"0{clock}" if clock[1:2] == ":" else clock for clock in clocks)
            cells = [f"{dates[day]} {clock}" for day, clock in zip(days, clocks, strict=True)]
        seconds = []
        for row, cell in enumerate(cells):
            try:
                seconds.append((datetime.fromisoformat(cell) - datetime.fromisoformat(cells[0])).total_seconds())
            except (ValueError, TypeError):
                raise self.error(row, f"{name}: {shown(cell)} is not a date and time; {advice}") from None
        return seconds


def _dates(days: set[str]) -> dict[str, date] | None:
    """Dates in one local spelling. The order of day and month only matters if it changes the gaps between them."""
    readings = []
    for form in _DATES:
        with contextlib.suppress(ValueError):
            readings.append({day: datetime.strptime(re.sub(r"\W+", " ", day).strip(), form).date() for day in days})
    gaps = {tuple(day - min(dates.values()) for day in dates.values()) for dates in readings}
    return readings[0] if len(gaps) == 1 else None


def _plain(text: str, decimal: str) -> str:
    thousands = "." if decimal == "," else ","
    if any(mark in text for mark in thousands + _GAPS):
        grouped = rf"^[1-9]\d{{0,2}}(?:[{thousands}{_GAPS}]\d{{3}})+(?![\d{thousands}])"
        text = re.sub(grouped, lambda number: re.sub(r"\D", "", number[0]), text, flags=re.MULTILINE)
    return text.replace(decimal, ".")


def column_name(heading: str) -> str:
    """A heading without its case and punctuation: `TPOT (ms)` is `tpot_ms`."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def read_sheet(path: Path, text: str, known: Callable[[str], str | None], needs: str) -> Sheet:
    """The rows below the header. `known` gives our name for a column's, or None; `needs` says what a header holds."""
    lines = text.split("\n")
    if not (header := _find_header(lines, known)):
        raise KvmathError(f"{path}: has no header that names {needs}")
    start, separator = header
    rows = _rows(path, lines, start, separator)
    titles = next(rows)[1]
    headings = [column_name(title) for title in titles]
    names = [known(heading) for heading in headings]
    for place, name in enumerate(names):
        if name and name in names[:place]:
            raise KvmathError(f"{path}, line {start + 1}: column {shown(name)} is given twice")
    sheet = Sheet(path, separator, headings, {name: [] for name in names if name}, [], [])
    wanted = [(place, sheet.columns[name]) for place, name in enumerate(names) if name]
    width, (first, _), commented = len(titles), wanted[0], []

    for line, cells in rows:
        if len(cells) != width or not cells[first][:1].isdigit():  # most rows need no closer look
            if all(map(_RULE.fullmatch, cells)) or [*map(column_name, cells)] == headings:
                continue
            fits = not any(headings[len(cells) :]) and not "".join(cells[width:]).strip()
            if _COMMENT.match(cells[0]) and (names[0] or not fits):  # else it starts a remark, such as "#1 baseline"
                if any(cell[:1].isdigit() for cell in cells):
                    commented.append(line)
                continue
            if not fits:
                raise KvmathError(f"{path}, line {line}: has {len(cells)} cells under {width} headings")
        sheet.lines.append(line)
        for place, column in wanted:
            column.append(cells[place].strip())
    if commented:
        tally = f"{len(commented):,}, from line {commented[0]}"
        sheet.notes.append(f"{path.name}: rows that start with # are left out ({tally}).")
    return sheet


def _find_header(lines: list[str], known: Callable[[str], str | None]) -> tuple[int, str] | None:
    """The first line that names `input_tokens` and another column, and its separator. A comment yields to the next."""
    header = None
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        cells = {mark: next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS}
        named = {mark: {known(column_name(cell)) for cell in cells[mark]} - {None} for mark in cells}
        separator = max(named, key=lambda mark: len(named[mark]))
        if named[separator] > {"input_tokens"}:
            header = number, separator
        if header and line.strip() and not line.lstrip().startswith("#"):
            break
    return header


def _rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    source = progress(lines[start:], f"Reading {path.name}")
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start + reader.line_num, cells
    except csv.Error as error:
        raise KvmathError(f"{path}, line {start + reader.line_num}: is not valid CSV ({error})") from None
