"""Rows of text within the terminal's width. No figure or name is broken across lines."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

_PIPED_WIDTH, _NARROWEST = 120, 40
_GAP = "  "

Column = Sequence[str]  # its heading, and then its cells
Line = tuple[str, str]  # the text, and its style for rich


def terminal_width() -> int:
    return max(shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns, _NARROWEST)


def laid_out(columns: list[Column], width: int) -> list[Line]:
    """What does not fit goes on below, beside a copy of the first columns, which tell the rows apart."""
    for whole in columns, [_unit_in_heading(column) for column in columns]:
        if _span([_least(column, width // 3) for column in whole]) <= width:
            return _lines(whole, width)
    keys = next((n for n in (1, 2, 3) if len(set(zip(*columns[:n], strict=True))) == len(columns[0])), 1)
    keys = keys if _span([_longest(column) for column in columns[:keys]]) <= width // 2 else 1
    parts = [columns[: keys + 1]]
    for column in columns[keys + 1 :]:
        if _span([_least(each, width // 2 - len(_GAP)) for each in (*parts[-1], column)]) > width:
            parts.append(columns[:keys])
        parts[-1].append(column)
    return [line for part in parts for line in (("", ""), *_lines(part, width))][1:]


def _unit_in_heading(column: Column) -> Column:
    """If its cells are all rates in one unit."""
    heading, *cells = column
    unit, *others = {re.sub(r"^[\d,.]+ (?=\S+/\S+$)", " ", cell) for cell in cells if cell} or {""}
    if others or not heading or not unit.startswith(" "):
        return column
    return [heading + unit, *(cell.removesuffix(unit) for cell in cells)]


def _span(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * len(widths)


def _longest(cells: Sequence[str]) -> int:
    return max(map(len, cells))


def _least(column: Column, prose: int) -> int:
    """The width that it needs if its heading wraps, and so does a cell that is longer than `prose`."""
    return min(_longest([*column[0].replace("_", " ").split(), *column[1:]]), prose)


def _lines(columns: list[Column], width: int) -> list[Line]:
    widths = [min(_longest(column), width) for column in columns]
    for prose in width, width // 3:  # headings give way first, and then the longest cells
        least = [_least(column, prose) for column in columns]
        while _span(widths) > width and (loose := [n for n, size in enumerate(widths) if size > least[n]]):
            widths[max(loose, key=lambda n: widths[n] - least[n])] -= 1
    lines = []
    for place, row in enumerate(zip(*columns, strict=True)):
        cells = [
            [cell] if len(cell) <= size else wrapped(cell if place else cell.replace("_", " "), size)
            for cell, size in zip(row, widths, strict=True)
        ]
        texts = (_GAP.join(["", *map(str.ljust, line, widths)]).rstrip() for line in zip_longest(*cells, fillvalue=""))
        lines += [(text, "" if place else "bold") for text in texts if text]
    return lines


def wrapped(text: str, width: int, first: str = "", later: str = "") -> list[str]:
    """`first` and `later` start its lines. A number stays on the line of its unit."""
    glued = re.sub(r"(?<=\d) (?=(\w?i?B|\w?FLOP|[mun]?s|token)\b)", "\0", text)
    lines = textwrap.wrap(glued, width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
