"""What both engines' start-up logs have in common.

Every pattern starts with plain text, which `re` finds ten times as fast as a choice: a log may be 100 MB long.
"""

import ast
import json
import re
from typing import Any, Literal, NamedTuple

from .secrets import masked

GIB = 2**30  # both engines print GiB, whether they write GB or GiB

# Why a server stopped. `pool`: too little was left for KV. `busy`: the GPU was not as free as the line asked.
# `states`: fewer recurrent states than requests. `context`: longer than the model's. `memory`: CUDA ran out.
# `serving`: it did so in a request.
Stop = Literal["pool", "busy", "states", "context", "memory", "serving"]

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_ERROR = re.compile(
    r"rror: (?:(?<=Error: )|(?<=: error: ))(?!Engine (?:core|process)|Worker\w* (?:init|fail))\S.{0,300}"
)
_DOCKER_END = re.compile(r'\\n", ?"stream".*')
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?|.""")
_LONGEST_REPR = 2**16


class Log(NamedTuple):
    version: str | None
    arguments: dict[str, Any]  # to launch it again with
    resolved: dict[str, Any]  # what the engine made of them, under the same names
    figures: dict[str, float]  # under the names of the start-up record, with sizes in bytes
    stop: Stop | None
    limit: float | None = None  # that the stop names: the free share of memory, or the states


def is_set(value: object) -> bool:
    """Whether a logged argument differs from what means off or automatic."""
    return value is True or value not in (None, False, 1, -1, "auto", "none", "null", "{}", [], "<redacted>")


def uncoloured(text: str) -> str:
    """Without colour codes, and out of the JSON in which Docker keeps each line."""
    text = _DOCKER_END.sub("", text).replace(r"\u003c", "<").replace(r"\u003e", ">").replace("\xa0", " ")
    for escape in "^[", r"\u001b", "\ufffd":
        text = text.replace(f"{escape}[", "\x1b[")
    return _COLOUR.sub("", text)


def numbers(text: str, *patterns: str) -> list[float]:
    """What the patterns capture where they write `#`. Each rank may print its own."""
    found = (re.findall(pattern.replace("#", r"(-?\d[\d,]{0,19}(?:\.\d+)?)"), text) for pattern in patterns)
    return [float(number.replace(",", "")) for group in found for number in group]


def first_error(text: str) -> str | None:
    """Later errors mostly follow from the first. A warning may quote one that did no harm."""
    for found in _ERROR.finditer(text):
        before = text[max(0, found.start() - 300) : found.start()].rpartition("\n")[2]
        if "WARNING" not in before and "Ignore import error" not in before:
            detail = re.search(
                "Value error, (.{1,300}?)(?: \\[type=|\n)", text[found.end() : found.end() + 999]
            )  # pydantic's
            return detail[1] if detail else re.split(r"[^\w.]", before)[-1] + found[0].strip()
    return None


def stop_of(text: str, signs: dict[str, Stop]) -> Stop | None:
    signs = signs | dict.fromkeys(("CUDA out of memory", "HIP out of memory", "CUDA error: out of memory"), "memory")
    return next((stop for sign, stop in signs.items() if sign in text), None)


def fields(text: str, opening: str) -> dict[str, Any]:
    """The items of the Python repr that follows `opening`. An object that is no literal is `...`."""
    found = re.search(rf"{opening}(.{{0,{_LONGEST_REPR}}})", text)
    items, depth = [""], 0
    for token in _TOKEN.findall(masked(found[1]) if found else ""):
        depth += (token in ("(", "[", "{", "<")) - (token in (")", "]", "}", ">"))
        if depth < 0:
            break
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    pairs = (re.fullmatch(r"""\s*['"]?([a-z]\w*)(?:['"]: ?|=)(.+?)\s*""", item) for item in items)
    return {pair[1]: _literal(pair[2]) for pair in pairs if pair}


def _literal(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
        json.dumps(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text if re.fullmatch(r"[\w./-]+", text) else ...
    return value
