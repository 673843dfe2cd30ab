"""Serving engines: what starts, and with what pool."""

import re

from .._core.errors import KvmathError, one_of, shown
from .engine import Engine
from .sglang import Sglang
from .vllm import Vllm

__all__ = ["ENGINES", "Engine", "engine_of"]

ENGINES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang}


def engine_of(text: object = None) -> Engine:
    """An engine from its name and an optional release, such as `vllm 0.33`. None is the newest vLLM."""
    if text is None:
        return Vllm(None)
    found = re.fullmatch(r"([a-z]+?)[\s=_-]*(v?\d\S*)?", text.strip().lower()) if isinstance(text, str) else None
    if not found:
        raise KvmathError(f"engine: needs a name and an optional release, such as 'vllm 0.33', not {shown(text)}")
    return ENGINES[one_of("engine", found[1], ENGINES)](found[2])
