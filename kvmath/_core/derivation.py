"""A traced result as working that a person can follow: plain text, Markdown or LaTeX."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias, get_args

from .columns import terminal_width, wrapped
from .errors import one_of
from .tables import escaped
from .terms import OPERATIONS, Term
from .unit_names import plain_digits, readable

Detail: TypeAlias = Literal["brief", "normal", "full"]

_WIDTH = 118
_BRIEF_ROWS = 8
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}
_BETWEEN = {"+": " + ", "max": ", ", "min": ", "}  # the operands of those that take any number
_TEXT = {
    "+": "{}",
    "-": "{} - {}",
    "*": "{} × {}",
    "/": "{} / {}",
    "^": "{}^{}",
    "max": "max({})",
    "min": "min({})",
    "ceil": "ceil({} / {})",
    "floor": "floor({} / {})",
    "if": "({2} if {0} <= {1} else {3})",
    "()": "({})",
}
_LATEX = _TEXT | {
    "*": r"{} \times {}",
    "/": r"\frac{{{}}}{{{}}}",
    "^": "{}^{{{}}}",
    "max": r"\max\left({}\right)",
    "min": r"\min\left({}\right)",
    "ceil": r"\left\lceil \frac{{{}}}{{{}}} \right\rceil",
    "floor": r"\left\lfloor \frac{{{}}}{{{}}} \right\rfloor",
    "if": r"\left({2} \text{{ if }} {0} \le {1} \text{{ else }} {3}\right)",
    "()": r"\left({}\right)",
}


class _Line(NamedTuple):
    """One step as the sides of an equation: name, formula, numbers put in, result."""

    text: tuple[str, ...]
    latex: tuple[str, ...]


class _Step(NamedTuple):
    term: Term
    expression: Term


_Section: TypeAlias = tuple[str, list[_Line]]  # under a heading


class Derivation(str):
    """The text of a derivation. A REPL shows it unescaped and within the terminal, and Jupyter typesets it."""

    _sections: Sequence[_Section] = ()
    _notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return "\n".join(_rows(self._sections, self._notes, min(terminal_width(), _WIDTH)))

    def to_markdown(self) -> str:
        """Markdown, with the equations in LaTeX between `$$` marks."""
        blocks = []
        for heading, lines in self._sections:
            rows = [f"{name} &= " + r" \\ &= ".join(_two_rows(sides)) for _, (name, *sides) in lines]
            if heading:
                blocks.append(f"**{escaped(heading)}**")
            blocks.append("$$\n\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}\n$$")
        return "\n\n".join(blocks + [escaped(note) for note in self._notes])

    _repr_markdown_ = to_markdown


def derive(
    roots: Iterable[tuple[str, Term]],
    notes: Sequence[str] = (),
    detail: Detail = "normal",
    headline: Iterable[Term] = (),
) -> Derivation:
    """The steps behind each root, under its heading. A step is shown once, before its first use.

    A brief derivation has the `headline`, the roots under the last heading, and what fits of the steps nearest them.
    """
    depth, roots = one_of("detail", detail, get_args(Detail)), list(roots)
    if depth == "brief" and roots:
        results = [root for heading, root in roots if heading == roots[-1][0]]
        sections = _brief({root: heading for heading, root in roots}, [*headline, *results])
    else:
        visited: set[Term] = set()
        sections = _sections([(heading, step) for heading, root in roots for step in _steps(root, visited, depth)])
    derivation = Derivation("\n".join(_rows(sections, notes)))
    derivation._sections, derivation._notes = sections, notes
    return derivation


def _sections(steps: list[tuple[str, _Step]]) -> list[_Section]:
    both_ways = any(_has_rate(step.expression) for _, step in steps)
    printed: set[_Line] = set()
    sections: list[_Section] = []
    for heading, step in steps:
        line = _Line(_sides(*step, _TEXT, both_ways), _sides(*step, _LATEX, both_ways))
        if line not in printed:
            printed.add(line)
            if not sections or sections[-1][0] != heading:
                sections.append((heading, []))
            sections[-1][1].append(line)
    return sections


def _rows(sections: Sequence[_Section], notes: Sequence[str] = (), width: int = _WIDTH) -> list[str]:
    rows = []
    for heading, lines in sections:
        if heading:
            rows.append(f"{heading}:")
        rows += [row for line in lines for row in _wrapped(line.text, "  " if heading else "", width)]
    return rows + [row for note in notes for row in wrapped(note, width)]


def _brief(headings: dict[Term, str], results: list[Term]) -> list[_Section]:
    """The results, and then one whole level of their working after another, while they fit on a whiteboard."""
    visited: set[Term] = set()
    steps = [step for root in results for step in _steps(root, visited, "normal")]
    expressions = dict(steps)

    def inputs(term: Term) -> Iterator[Term]:
        if term in expressions:
            yield term
        elif term.kind not in ("folded", "stated"):
            for operand in term.operands:
                yield from inputs(operand)

    def written(chosen: set[Term]) -> list[_Section]:
        def with_heading(term: Term) -> Term:  # headings take a row each, so a part's result takes the heading's name
            return term if term in results or term not in headings else replace(term, name=headings[term])

        return _sections([("", _Step(with_heading(term), value)) for term, value in steps if term in chosen])

    chosen = set(results)
    while nearer := {used for term in chosen for used in inputs(expressions[term])} - chosen:
        if len(_rows(written(chosen | nearer))) > _BRIEF_ROWS:
            break
        chosen |= nearer
    return written(chosen)


def _steps(term: Term, visited: set[Term], depth: str) -> Iterator[_Step]:
    """Named terms, each after those that it uses. A sum made on the way into a formula takes the parameter's name."""
    if term in visited:
        return
    visited.add(term)
    abridged = term.kind in ("folded", "stated")
    if term.kind == "solved" or (abridged and depth != "full"):
        if term.kind != "folded":
            yield _Step(term, Term("constant", term.value, (), term.name, term.unit))
        return
    for operand in term.operands:
        fresh = operand not in visited
        yield from _steps(operand, visited, depth)
        worked_out = fresh and term.kind == "parameter" and _without_unit_factors(operand).kind in OPERATIONS
        if term.kind == "step" or worked_out or (abridged and operand.name != term.name):
            yield _Step(term, operand)


def _has_rate(expression: Term) -> bool:
    return any(map(_has_rate, expression.operands)) if expression.kind in OPERATIONS else expression.unit == "B/s"


def _sides(term: Term, expression: Term, style: dict[str, str], both_ways: bool) -> tuple[str, ...]:
    """Beside a bandwidth a size is decimal, to be divided by eye. `both_ways` gives a resulting size in both forms."""

    def word(text: str) -> str:
        if style is _TEXT:
            return text
        return r"\text{" + text.replace("_", " ").replace("^2", "\N{SUPERSCRIPT TWO}") + "}"

    decimal, result = _has_rate(expression), _amount(term)

    def symbol(leaf: Term) -> str:
        return word(leaf.name or (_amount(leaf, decimal) if leaf.kind == "literal" else plain_digits(leaf.value, 4)))

    formula = _written(expression, style, symbol)
    numbers = _written(expression, style, lambda leaf: word(_amount(leaf, decimal)))
    results = [result, _amount(term, decimal=True)] if both_ways else [result]
    return tuple(dict.fromkeys((word(term.name), formula, numbers, *map(word, results))))


def _amount(term: Term, decimal: bool = False) -> str:
    if term.unit in ("B", "B/token") and abs(term.value) < 10**5:
        return f"{plain_digits(term.value, 5)} {term.unit}"
    return readable(term.value, term.unit, digits=4, decimal=decimal)


def _without_unit_factors(term: Term) -> Term:
    """Drop a factor of one token, which is there for the unit check alone."""
    while term.kind in ("*", "/") and (factor := term.operands[1]).kind == "constant" and factor.value == 1:
        if factor.unit not in ("", "token") or factor.name:
            break
        term = term.operands[0]
    return term


def _written(term: Term, style: dict[str, str], leaf: Callable[[Term], str]) -> str:
    term = _without_unit_factors(term)
    if term.kind not in OPERATIONS:
        return leaf(term)
    stacked = style is _LATEX and term.kind in ("/", "ceil", "floor")
    binding = 0 if stacked else _BINDING.get("/" if term.kind in ("ceil", "floor") else term.kind, 0)
    parts = []
    for place, operand in enumerate(map(_without_unit_factors, term.operands)):
        text = _written(operand, style, leaf)
        needed = binding + (place > 0 and term.kind not in ("+", "*") and binding > 0)
        raised = term.kind == "^" and not place and (operand.kind == "^" or bool(re.search(r"^-|\d [A-Za-z]", text)))
        parts.append(style["()"].format(text) if raised or _BINDING.get(operand.kind, 9) < needed else text)
    return style[term.kind].format(*([_BETWEEN[term.kind].join(parts)] if term.kind in _BETWEEN else parts))


def _two_rows(sides: Sequence[str]) -> list[str]:
    return [sides[0], " = ".join(sides[1:])] if len(sides) > 2 else [" = ".join(sides)]


def _wrapped(sides: tuple[str, ...], indent: str, width: int) -> list[str]:
    name, *rest = sides
    if len(one_line := indent + " = ".join(sides)) <= width:
        return [one_line]
    margin = indent + " " * len(name)
    return [
        row
        for start, text in zip((indent + name, margin), _two_rows(rest), strict=False)
        for row in wrapped(text, width, f"{start} = ", margin + "   ")
    ]
