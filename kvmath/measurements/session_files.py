"""Sessions from a workload's YAML, or from a recording."""

from __future__ import annotations

import os
from pathlib import Path

from .._core.arguments import Measure
from ..serving.agents import sessions_of
from ..serving.workloads import Agents, Sessions
from ..specs.loading import Source, load
from .trace_files import load_trace


def load_sessions(source: Agents | Source, *, count: int | str, pause_cap: Measure | None = None) -> Sessions:
    """`count` sessions of a workload: `agentx-142k`, `agentx-256k`, `agentx-1m`, a YAML file, or recorded sessions.

    `pause_cap` replaces the workload's limit on a pause. A recording is a JSON file or a folder, as `load_trace` reads.

    >>> 45_000 < load_sessions("agentx-142k", count=16).context < 60_000
    True
    """
    if isinstance(source, str | os.PathLike) and (
        Path(source).suffix.lower() in (".json", ".jsonl") or os.path.isdir(source)
    ):
        return load_trace(source).sessions(count=count, max_pause=pause_cap)
    spec = load(Agents, "workload", source)
    return sessions_of(spec if pause_cap is None else spec.replace(pause_cap=pause_cap), count, spec.handling)
