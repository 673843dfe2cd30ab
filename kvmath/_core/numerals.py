"""Numbers as people type them. Parsing is exact and bounded, and never evaluates text."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from .errors import KvmathError, shown

_LONGEST_TEXT = 100
_LARGEST_EXPONENT = 30
_NUMERAL = re.compile(r"([+-]?)([.,]?[0-9](?:[0-9.,_' ]*[0-9])?\.?)(?:[eE]([+-]?[0-9]+))? *(.*)", re.DOTALL)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,.' ])[0-9]{3}(?:\1[0-9]{3})*")
_TOKEN_SUFFIXES = {"": 1, "k": 1000, "K": 2**10, "m": 10**6, "M": 2**20}


class Numeral(NamedTuple):
    value: Fraction
    last_place: Fraction  # the value of a 1 in the last digit written
    suffix: str


def read_numeral(text: str, *, whole_suffixes: tuple[str, ...] = ()) -> Numeral:
    """Split text into a number and what follows it.

    `1,000` could be one or a thousand. It is a thousand before one of `whole_suffixes`, and refused elsewhere.

    >>> read_numeral("3,35 TB/s")
    Numeral(value=Fraction(67, 20), last_place=Fraction(1, 100), suffix='TB/s')
    """
    if len(text) > _LONGEST_TEXT:
        raise KvmathError(f"{shown(text)} is beyond the limit of {_LONGEST_TEXT} characters for a number")
    spaced = "".join(" " if unicodedata.category(letter) == "Zs" else letter for letter in text)
    if not (found := _NUMERAL.fullmatch(spaced.strip())):
        raise KvmathError(f"{shown(text)} is not a number such as 3.35, 4096 or 1e12")
    sign, digits, exponent, suffix = found.groups()
    if abs(int(exponent or 0)) > _LARGEST_EXPONENT:
        raise KvmathError(f"{shown(text)} has an exponent beyond {_LARGEST_EXPONENT}")

    digits = digits.replace("_", "")
    if _GROUPED.fullmatch(digits) and digits.count(",") == 1 and suffix not in whole_suffixes:
        readings = (f"{digits.replace(',', mark)} {suffix}".strip() for mark in ("", "."))
        raise KvmathError(f"{shown(text)} is ambiguous; write {' or '.join(readings)}")
    whole, decimals = _split_at_decimal_mark(digits)
    if _GROUPED.fullmatch(whole):
        whole = re.sub(r"\D", "", whole)
    if not (whole + decimals).isdigit():
        raise KvmathError(f"{shown(text)} has separators in odd places; write digits with at most one decimal point")
    last_place = Fraction(10) ** (int(exponent or 0) - len(decimals))
    return Numeral(int(sign + whole + decimals) * last_place, last_place, suffix)


def _split_at_decimal_mark(digits: str) -> tuple[str, str]:
    mark = max(digits.rfind("."), digits.rfind(","))
    if mark < 0 or (_GROUPED.fullmatch(digits) and digits.count(".") != 1):
        return digits, ""
    return digits[:mark], digits[mark + 1 :]


def read_count(text: str) -> int:
    """A whole number. As in vLLM, K is 1,024, M is 2^20, k is 1,000 and m is 10^6.

    >>> read_count("128K"), read_count("128k"), read_count("131,072")
    (131072, 128000, 131072)
    """
    value, _, suffix = read_numeral(text, whole_suffixes=("", "token", "tokens"))
    suffix = re.sub(r" *tokens?$", "", suffix)
    if suffix not in _TOKEN_SUFFIXES or (value * _TOKEN_SUFFIXES[suffix]).denominator != 1:
        raise KvmathError(f"{shown(text)} is not a whole number such as 4096, 32K (32,768) or 32k (32,000)")
    if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text.strip()):
        raise KvmathError(f"{shown(text)} is ambiguous; write {value} or {value * 1000}")
    return int(value * _TOKEN_SUFFIXES[suffix])


def as_number(value: Fraction) -> int | float:
    """An int where that is exact."""
    return int(value) if value.denominator == 1 else float(value)
