"""Serving engines: what starts, and with what pool."""

import pkgutil
import re
from collections import UserDict
from typing import Any, cast

from .._core.errors import KvmathError, one_of, shown
from .engine import Engine
from .vllm import Vllm

__all__ = ["ENGINES", "Engine", "engine_of"]


class _Engines(UserDict[str, Any]):
    """An engine may be given by its dotted name, so that only the commands which ask for it wait for its import."""

    def __getitem__(self, name: str) -> type[Engine]:
        engine = self.data[name]
        return cast(type[Engine], pkgutil.resolve_name(engine) if isinstance(engine, str) else engine)


ENGINES = _Engines({"vllm": Vllm, "sglang": "kvmath.engines.sglang:Sglang"})


def engine_of(text: object = None) -> Engine:
    """An engine from its name and an optional release, such as `vllm 0.33`. None is the newest vLLM."""
    if text is None:
        return Vllm(None)
    found = re.fullmatch(r"([a-z]+?)[\s=_-]*(v?\d\S*)?", text.strip().lower()) if isinstance(text, str) else None
    if not found:
        raise KvmathError(f"engine: needs a name and an optional release, such as 'vllm 0.33', not {shown(text)}")
    return ENGINES[one_of("engine", found[1], ENGINES)](found[2])
