"""Measured runs from a CSV table or from a load generator's results, as `calibrate` takes them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from .._core.arguments import naming, real, single, whole
from .._core.errors import KvmathError, shown, suggestion
from .._core.units import Quantity, measured
from ..specs.deployment import LAYOUT, Deployment, checked
from ..specs.files import as_path, is_json, json_records, read_text
from ..specs.loading import beside, load_model
from ..specs.model import Model
from ..specs.spec import read_flag
from .benchmarks import Result, read_results
from .sheet import read_sheet

LARGEST_RESULTS = 256 * 2**20  # bytes; load generators may keep the text of every request

_SETTINGS = ("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")
_LAYOUT = (*LAYOUT, "weight_dtype", "kv_dtype", "compute_dtype", "draft_tokens", *_SETTINGS)
_COUNTS = ("input_tokens", "output_tokens", "concurrency")
_TIMES = ("tpot", "ttft", "tpot_ms", "ttft_ms")
_SHARES = ("prefix_hit", "acceptance_length")
_COLUMNS = {name: name for name in ("model", "hardware", "engine", "requests", *_LAYOUT, *_COUNTS, *_TIMES, *_SHARES)}
_NEEDS = "input_tokens, output_tokens, concurrency and tpot_ms or ttft_ms (of a load generator's files, give the JSON)"
_NO_VALUE = ("", "na", "n/a", "nan", "null", "none", "-")
_MOST_NOTES = 20
_NEARLY_FULL = 0.85  # of the concurrency: the mean in flight that a closed loop keeps up, with its start and its tail
_HALF_EMPTY = 0.5

Run: TypeAlias = dict[str, Any]


def load_runs(path: str | os.PathLike[str], deployment: Deployment | None = None) -> list[dict[str, Any]]:
    """Runs for `calibrate`, from a CSV table or the JSON of `vllm bench serve`, SGLang, AIPerf or GuideLLM.

    `deployment` is what was measured. A CSV row may instead give, or change, its `model`, `hardware` and layout.
    A result that is no closed loop, or in which every request failed, is skipped. What was skipped or is doubtful is
    in the first run's `notes`, which `calibrate` passes on.
    """
    with naming("path"):
        file = as_path(path)
    return read_runs([file], None if deployment is None else checked(deployment))


def read_runs(files: Iterable[Path], deployment: Deployment | None) -> list[Run]:
    runs: list[Run] = []
    notes: list[str] = []
    for file in files:
        text, before = read_text(file, LARGEST_RESULTS), len(runs) + len(notes)
        runs += (_benchmark_runs if is_json(file, text) else _table_runs)(file, text, deployment, notes)
        if len(runs) + len(notes) == before:
            raise KvmathError(f"{file}: has no runs")
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"There are {len(notes) - _MOST_NOTES:,} more notes on the runs."]
    if not runs:
        raise KvmathError(f"no run can be used. {' '.join(notes)}")
    if notes:
        runs[0]["notes"] = tuple(notes)
    return runs


def _benchmark_runs(file: Path, text: str, deployment: Deployment | None, notes: list[str]) -> Iterator[Run]:
    if deployment is None:
        raise KvmathError(f"{file}: a benchmark result needs what it ran on; give the model, hardware and layout")
    results: list[Result] = []
    for number, record in json_records(file, text):
        with naming(f"{file}, result {number}"):
            results += read_results(record)
    for number, result in enumerate(results, 1):
        where = f"{Path(file.parent.name, file.name)}, result {number}"  # AIPerf's files differ only in their folders
        if reason := _unusable(result):
            notes.append(f"{where} is skipped: {reason}.")
            continue
        with naming(f"{file}, result {number}"):
            run = _benchmark_run(result, deployment)
        notes += (f"{where}: {doubt}." for doubt in _doubts(result, run, deployment))
        yield run


def _unusable(result: Result) -> str | None:
    if not result.completed:
        return "every request failed"
    if result.ramped and (result.in_flight or 0) < _NEARLY_FULL * (result.concurrency or float("inf")):
        return "it is a ramp-up, not a closed loop; hold the load steady"
    if result.concurrency is None:
        return "it is not a closed loop; set the benchmark's concurrency, and no request rate"
    if not (result.input_tokens and result.output_tokens):
        return "it gives no counts of tokens"
    if not (result.tpot_ms or result.ttft_ms):
        return "it gives no TPOT or TTFT; run the benchmark with streaming"
    return None


def _benchmark_run(result: Result, deployment: Deployment) -> Run:
    if result.acceptance_length and not deployment.draft_tokens:
        if not result.draft_tokens:
            raise KvmathError("the server speculated; give the deployment its draft_tokens")
        deployment = deployment.replace(draft_tokens=result.draft_tokens)
    optional = {
        "tpot": result.tpot_ms and _milliseconds("tpot", result.tpot_ms),
        "ttft": result.ttft_ms and _milliseconds("ttft", result.ttft_ms),
        "acceptance_length": result.acceptance_length,
        "prefix_hit": result.prefix_hit,
    }
    return {
        "deployment": deployment,
        "input_tokens": max(1, round(result.input_tokens or 0)),
        "output_tokens": max(1, round(result.output_tokens or 0)),
        "concurrency": _concurrency(result),
        "requests": max(result.completed, _concurrency(result)),
        **{name: value for name, value in optional.items() if value is not None},
    }


def _limit(result: Result) -> int:
    return min(result.concurrency or 1, max(result.completed, round(result.in_flight or 0)))


def _concurrency(result: Result) -> int:
    """The benchmark's limit, unless far fewer requests were in flight."""
    few = result.in_flight and result.in_flight < _HALF_EMPTY * _limit(result)
    return max(1, round(result.in_flight or 0)) if few else _limit(result)


def _doubts(result: Result, run: Run, given: Deployment) -> Iterator[str]:
    if result.failed:
        yield f"{result.failed:,} of {result.failed + result.completed:,} requests failed, and the means leave them out"
    if result.in_flight and result.in_flight < _NEARLY_FULL * _limit(result):
        advice = "send more of them" if run["concurrency"] == _limit(result) else "that is taken as its concurrency"
        yield f"a mean of {result.in_flight:.1f} requests were in flight, not {_limit(result)}; {advice}"
    if run["deployment"] != given:
        yield f"the server speculated, so draft_tokens is taken to be its {result.draft_tokens}"


def _milliseconds(name: str, value: object) -> Quantity:
    if isinstance(value, str) and value.endswith("s"):
        return measured(single(name, value, "s"), "s")
    return measured(real(name, value, least=1e-6, most=1e12) / 1000, "s")


def _table_runs(file: Path, text: str, base: Deployment | None, notes: list[str]) -> Iterator[Run]:
    sheet = read_sheet(file, text, _COLUMNS.get, _NEEDS)
    for name in filter(None, sheet.headings):  # a column that we do not know might have changed the run
        if name not in _COLUMNS and not name.startswith(("note", "remark", "comment")):
            advice = f"(start its name with `note` to skip it); {suggestion(name, _COLUMNS)}"
            raise KvmathError(f"{file}: column {shown(name)} is not known {advice}")
        if name in ("tpot", "ttft") and f"{name}_ms" in sheet.headings:
            raise KvmathError(f"{file}: column {shown(name)} is given twice")
    shares = (*_SHARES, "gpu_memory_utilization")
    columns = sheet.with_plain_numbers(
        (*_TIMES, *shares), (*_COUNTS, "requests", *_SETTINGS[:2]), small=("tpot", "tpot_ms", *shares)
    ).columns
    notes += sheet.notes
    models: dict[str, Model] = {}
    for place, line in enumerate(sheet.lines):
        row = {name: cells[place] for name, cells in columns.items() if cells[place].lower() not in _NO_VALUE}
        with naming(f"{file}, line {line}"):
            if missing := [name for name in (*_COUNTS, *(() if base else ("model", "hardware"))) if name not in row]:
                raise KvmathError(f"needs {' and '.join(missing)}")
            if row.keys().isdisjoint(_TIMES):
                raise KvmathError("needs tpot_ms or ttft_ms")
            layout = _layout(row, str(file.parent), models)
            yield {
                "deployment": base.replace(**layout) if base else Deployment(**layout),
                **{name: whole(name, row[name]) for name in (*_COUNTS, "requests") if name in row},
                **{name: measured(single(name, row[name], "s"), "s") for name in ("tpot", "ttft") if name in row},
                **{name[:4]: _milliseconds(name, row[name]) for name in ("tpot_ms", "ttft_ms") if name in row},
                **{name: real(name, row[name], most=2**10) for name in _SHARES if name in row},
                **({"engine": row["engine"]} if "engine" in row else {}),
            }


def _layout(row: dict[str, str], folder: str, models: dict[str, Model]) -> dict[str, Any]:
    """A row's arguments to `Deployment`. `models` keeps those that earlier rows loaded."""
    layout: dict[str, Any] = {name: row[name] for name in _LAYOUT if name in row}
    if "ep" in row:
        with naming("ep"):
            layout["ep"] = read_flag({"1": True, "0": False}.get(row["ep"], row["ep"]))
    if "hardware" in row:
        layout["hardware"] = beside(folder, row["hardware"], "hardware")
    if name := row.get("model"):
        layout["model"] = models[name] = models.get(name) or load_model(beside(folder, name, "model"))
    return layout
