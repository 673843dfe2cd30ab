"""The one kind of error that bad input raises, and helpers to word it."""

import reprlib
import unicodedata
from collections.abc import Iterable

from .spellings import nearest


class KvmathError(ValueError):
    """Bad input. The message names the argument or the file, what was given and what would do."""


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 160
_brief.maxlevel = 2


def shown(value: object) -> str:
    """A value as an error quotes it: short, however large the input."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    if hasattr(type(value), "to_dict"):  # a spec or a record, which would print as a table
        return f"a whole {type(value).__name__}"
    return _brief.repr(value)


def printable(text: str) -> str:
    """Keep a name from a file from sending escape codes to the terminal."""
    return "".join(
        letter if letter.isprintable() or unicodedata.category(letter) == "Zs" else ascii(letter)[1:-1]
        for letter in text
    )


def suggestion(given: object, known: Iterable[str], otherwise: str = "") -> str:
    """The known names nearest to a wrong one. If none is near, `otherwise` or all of them."""
    names = list(known)
    near = nearest(given, names) if isinstance(given, str) else []
    return f"did you mean {' or '.join(near)}?" if near else otherwise or f"choose from {', '.join(names)}"


def one_of(name: str, given: object, known: Iterable[str]) -> str:
    """`given` as one of the `known` words, whatever its case, and with hyphens or underscores."""
    names = {word.replace("-", "_"): word for word in known}
    word = given.strip().lower().replace("-", "_") if isinstance(given, str) else None
    if word is None or word not in names:
        raise KvmathError(f"{name} {shown(given)} is not known; {suggestion(given, names.values())}")
    return names[word]
