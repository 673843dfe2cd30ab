"""Fit a calibration to measured runs."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.arguments import naming, real, single, whole
from .._core.dimensions import Count
from .._core.errors import KvmathError, shown, suggestion
from .._core.progress import progress
from .._core.search import last_within
from .._core.terms import plain
from .._core.unit_names import readable
from .._core.units import Quantity, measured
from ..engines import Engine, engine_of
from ..formulas.batch import Batch
from ..formulas.step import Forward, prefill_pass
from ..serving.caveats import checked_acceptance, features
from ..serving.disaggregated import PairTiming
from ..serving.estimate import Loop, closed_loop, first_wave_of
from ..serving.server import Server, Workload, servers_of, views_of
from ..specs.calibration import Calibration, Constants, load_calibration
from ..specs.loading import Source
from ..specs.spec import plain_fields
from ..specs.view import View
from .fitting import STEP_SCALE, Measurements
from .runs import load_runs

# A TTFT with no queue is rare and shows prefill alone. One under load depends on how the client starts its requests.
_WEIGHTS = {"tpot": 1, "ttft": 4, "ttft_loaded": 0.1}
_ENOUGH_TO_COVER, _ENOUGH_FOR_A_RANGE = 10, 30  # runs
_UNEXPLAINED = 2.5  # times the estimate of a TTFT, once the run's own TPOT has rescaled it
_IMPLAUSIBLE = 30  # times the estimate of a TPOT, which is likelier a wrong unit than a slow server
_COVERED = 1.3  # the most by which the median run with a feature may miss
_REQUIRED = ("deployment", "input_tokens", "output_tokens")
_OPTIONAL = ("requests", "prefix_hit", "acceptance_length", "engine", "weight", "notes")
_KEYS = (*_REQUIRED, "concurrency", "tpot", "ttft", *_OPTIONAL)
_FEW = 5  # runs, up to which they anchor the estimate and are listed
_ANCHOR_TRUST = 25  # the weight that so few share: they are of the very server that is asked about


class _Run(NamedTuple):
    view: View
    prefill: View | None  # where it is separate
    load: Workload
    concurrency: int  # of a disaggregated run, the requests that were decoding
    clients: int
    first_wave: Count
    times: dict[str, float]  # those that are fitted, by their names in an `Estimate`
    weight: float
    notes: list[str]
    engine: Engine


def calibrate(
    measurements: Iterable[Mapping[str, Any]] | str | os.PathLike[str], *, start: Calibration | Source | None = None
) -> Calibration:
    """Fit the constants of `estimate` to measured runs. Up to five runs mainly rescale `start`, the shipped ones.

    Each run maps `deployment`, `input_tokens`, `output_tokens`, `concurrency`, and `tpot`, `ttft` or both; also
    `requests`, `prefix_hit`, `acceptance_length`, `engine`, `notes` and a `weight` (1 by default) where they apply. Of
    a `Disaggregated` run, TPOT is fitted, and TTFT tells how many requests were decoding. A path is read by
    `load_runs`. This needs scipy.

    >>> from kvmath import Deployment
    >>> run = {"deployment": Deployment("llama-3.1-8b", "h100"), "input_tokens": 128, "output_tokens": 128}
    >>> calibrate([run | {"tpot": "12 ms"}]).step_scale > 1
    True
    """
    prior, given = load_calibration(start), checked_runs(measurements)
    if not (runs := [run for run in given if run.times]):
        raise KvmathError("measurements: needs at least one run with a tpot or a ttft")

    data, floors = measurements_of(runs, prior)
    few, too_fast = len(runs) <= _FEW, data.seconds["tpot"] < floors["tpot"]
    before = data.ratios(plain_fields(prior))
    unexplained = list(_set_aside_waits(data, before)) if few else []
    anchor = few and not np.any(too_fast | (before["tpot"] > _IMPLAUSIBLE))
    constants = data.fit(plain_fields(prior), anchor=anchor, trust=_ANCHOR_TRUST / len(runs) if anchor else 1)
    ratios = data.ratios(plain_fields(prior) | constants)
    if anchor and any(run.prefill for run in runs):
        constants, ratios = _with_pairs_reproduced(runs, data, prior, constants)

    counts = {
        "runs gave only a TTFT that is mostly waiting, and were not used.": len(given) - len(runs),
        "runs were faster than the floor: check their units, dtypes and speculation.": sum(too_fast),
        "measured times, under no queue, are more than a factor of two from the fit.": sum(
            np.sum(np.abs(np.log(ratios[name])) > np.log(2)) for name in ("tpot", "ttft")
        ),
    }
    notes = [f"{count} {text}" for text, count in counts.items() if count] + [n for run in given for n in run.notes]
    contexts = sorted(plain(run.load.input_tokens + run.load.output_tokens) for run in runs)
    return with_constants(prior, constants).replace(
        **_range("", ratios["tpot"], ratios["tpot"]),
        **_range("ttft_", *data.ttft_ratios(plain_fields(prior) | constants)),
        name="calibration",
        source="kvmath.calibrate, on measured runs",
        checked="",
        notes=list(dict.fromkeys([*unexplained, *notes])),
        compared=list(_compared(data, ratios, floors)) if few else [],
        runs=len(runs),
        longest_context=max(prior.longest_context, contexts[-_ENOUGH_TO_COVER:][0]),
        covers=sorted(
            {*prior.covers, *_covered(runs, np.where(np.isnan(ratios["tpot"]), ratios["ttft"], ratios["tpot"]))}
        ),
    )


def _with_pairs_reproduced(
    runs: list[_Run], data: Measurements, prior: Calibration, constants: dict[str, float]
) -> tuple[dict[str, float], dict[str, Any]]:
    """The fit takes a pair's decode batch as given, where `estimate` finds it. So rescale until that agrees too."""

    def ratios_at(scale: float) -> dict[str, Any]:
        scaled = constants | {"step_scale": scale}
        ratios, c = data.ratios(plain_fields(prior) | scaled), Constants.of(with_constants(prior, scaled))
        for place, run in enumerate(runs):
            if run.prefill:
                pair = servers_of(run.engine, run.prefill, run.view, c, run.load.longest)
                timing = PairTiming(*pair, run.load, run.clients, run.first_wave)
                ratios["tpot"][place] = run.times["tpot"] / plain(timing.tpot)
        return ratios

    least, most = round(1000 * STEP_SCALE.least), round(1000 * STEP_SCALE.most)
    scale = last_within(lambda n: np.nanmean(np.log(ratios_at(n / 1000)["tpot"])) > 0, least, most) / 1000
    return constants | {"step_scale": scale}, ratios_at(scale)


def with_constants(prior: Calibration, constants: dict[str, float]) -> Calibration:
    timed = {name: measured(n, "s") for name, n in constants.items() if isinstance(getattr(prior, name), Quantity)}
    return prior.replace(**constants | timed)


def measurements_of(runs: list[_Run], prior: Calibration) -> tuple[Measurements, dict[str, Any]]:
    """And the floor under each time."""
    loops, steps, prefills = zip(*(_loop(run, prior) for run in progress(runs, "Reading runs", len(runs))), strict=True)
    seconds = {name: np.array([run.times.get(name, np.nan) for run in runs]) for name in _WEIGHTS}
    weights = {name: weight * np.array([run.weight for run in runs]) for name, weight in _WEIGHTS.items()}
    floors = {"tpot": np.array(steps), "ttft": np.array(prefills), "ttft_loaded": np.array(prefills)}
    return Measurements(list(loops), seconds, weights), floors


def _set_aside_waits(data: Measurements, ratios: dict[str, Any]) -> Iterator[str]:
    """Give no weight to a TTFT under load that is far longer than its run's TPOT accounts for, and say so."""
    excess = ratios["ttft_loaded"] / np.nan_to_num(ratios["tpot"], nan=1)
    for place in np.flatnonzero(excess > _UNEXPLAINED):
        data.weights["ttft_loaded"][place] = 0
        waited = readable(data.seconds["ttft_loaded"][place], "s")
        yield (
            f"Run {place + 1}: its settings cannot explain a TTFT of {waited}, which is not fitted. "
            "If requests waited for a slot, give the server's max_num_seqs and its KV memory."
        )


def _compared(data: Measurements, ratios: dict[str, Any], floors: dict[str, Any]) -> Iterator[str]:
    for place, name in itertools.product(range(len(floors["tpot"])), _WEIGHTS):
        if np.isfinite(time := data.seconds[name][place]):
            taken, fitted, floor = (readable(n, "s") for n in (time, time / ratios[name][place], floors[name][place]))
            yield f"run {place + 1}, {name[:4].upper()}: measured {taken}, estimate {fitted}, floor {floor}"


def checked_runs(measurements: object) -> list[_Run]:
    if isinstance(measurements, str | os.PathLike):
        measurements = load_runs(measurements)
    if not isinstance(measurements, Iterable) or isinstance(measurements, Mapping):
        raise KvmathError(f"measurements: needs a list of runs, each a mapping, not {shown(measurements)}")
    runs = []
    for number, record in enumerate(measurements, 1):
        with naming(f"run {number}"):
            runs.append(_checked_run(record))
    return runs


def _checked_run(record: object) -> _Run:
    if not isinstance(record, Mapping):
        raise KvmathError(f"needs a mapping of {', '.join(_KEYS)}, not {shown(record)}")
    if unknown := [key for key in record if key not in _KEYS]:
        raise KvmathError(f"{shown(unknown[0])} is not a key of a run; {suggestion(unknown[0], _KEYS)}")
    if missing := [key for key in _REQUIRED if key not in record]:
        raise KvmathError(f"needs {missing[0]}")
    times = {name: single(name, record[name], "s") for name in ("tpot", "ttft") if record.get(name) is not None}
    if not times:
        raise KvmathError("needs tpot or ttft")
    notes = record.get("notes") or []
    if not isinstance(notes, str | list | tuple):
        raise KvmathError(f"notes: needs text, or a list of it, not {shown(notes)}")

    (prefill, view), concurrency = views_of(record["deployment"]), whole("concurrency", record.get("concurrency", 1))
    load = Workload(
        whole("input_tokens", record["input_tokens"]),
        output := whole("output_tokens", record["output_tokens"]),
        real("prefix_hit", record.get("prefix_hit", 0)),
        checked_acceptance(record.get("acceptance_length"), view.draft_tokens),
    )
    requests = None if record.get("requests") is None else whole("requests", record["requests"])
    clients, first_wave = concurrency, first_wave_of(concurrency, requests)
    if prefill:
        waiting = times.pop("ttft", 0)
        concurrency = math.ceil(concurrency / (1 + waiting / (output * times["tpot"]))) if times else concurrency
    elif concurrency > 1 and "ttft" in times:
        times["ttft_loaded"] = times.pop("ttft")
    weight = real("weight", record.get("weight", 1), most=1e6)
    notes = [notes] if isinstance(notes, str) else [*map(str, notes)]
    return _Run(
        view, prefill, load, concurrency, clients, first_wave, times, weight, notes, engine_of(record.get("engine"))
    )


def _loop(run: _Run, prior: Calibration) -> tuple[Loop, float, float]:
    """And the floors of its TPOT and TTFT."""
    server = Server(run.engine, run.view, Constants.of(prior), run.load.longest, "decode" if run.prefill else None)
    # Decode alone has its prompts computed already, and is a server for each request: none feels another's prefill.
    load = run.load._replace(prefix_hit=1) if run.prefill else run.load
    loop = closed_loop(server, load, run.concurrency, run.first_wave)
    step = Forward(server.view, Batch(server.decoding(run.load.mean_context, loop.running))).floor
    floors = plain(step / run.load.acceptance_length), plain(prefill_pass(server.view, *run.load.new_and_cached).floor)
    return loop._replace(servers=run.concurrency) if run.prefill else loop, *floors


def _range(prefix: str, for_low: Any, for_high: Any) -> dict[str, float]:
    if np.isfinite(for_low).sum() < _ENOUGH_FOR_A_RANGE:
        return {}
    low, high = np.round([np.nanquantile(for_low, 0.05), np.nanquantile(for_high, 0.95)], 2).tolist()
    return {f"{prefix}low": min(max(low, 0.01), 1), f"{prefix}high": min(max(high, 1), 100)}


def _covered(runs: list[_Run], ratios: Any) -> Iterator[str]:
    """The GPUs and features that enough runs had, and that the fit then describes."""
    misses: dict[str, list[float]] = {}
    for run, miss in zip(runs, np.fmax(ratios, 1 / ratios), strict=True):
        for name in features(run.view, plain(run.load.prefix_hit), run.prefill) if np.isfinite(miss) else ():
            misses.setdefault(name, []).append(miss)
    enough = min(_ENOUGH_TO_COVER, len(runs))
    return (name for name, found in misses.items() if len(found) >= enough and np.median(found) <= _COVERED)
