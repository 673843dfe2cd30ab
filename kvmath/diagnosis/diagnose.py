"""Why a server did not start or is slow, from its launch line, its log and its metrics, and what would help."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._core.derivation import Derivation, Detail
from .._core.errors import KvmathError
from .._core.export import Row, flat, jsonable
from .._core.tables import Table, Tabular
from .._core.units import Quantity
from ..engines.log import StartupLog
from ..serving.estimate import Estimate
from ..specs.deployment import LAYOUT, Deployment, label, layout_text
from ..specs.files import as_path, read_text
from ..specs.hardware import Hardware
from ..specs.loading import Source
from ..specs.model import Model
from .findings import Findings, figure
from .launch import Launch, hardware_of
from .pasted import read_pasted
from .remedies import Remedies, Remedy, changes
from .speed import Speed, Speedup, observed, side_by_side
from .telemetry import Metrics, read_metrics

LARGEST_LOG = 256 * 2**20
# One word with a dot or a slash, unless it is a flag, an assignment, a call or JSON.
_PATH = re.compile(r"""(?!-|\w+=|[\w.]+\(\w+=|.*[(\[]')(?=.*[./\\])[^\s"{]+""")
_FIGURES = (
    "weights",
    "available_kv",
    "tokens_per_rank",
    "concurrency_per_rank",
    "max_running_requests",
    "longest_request",
)
_CHANGES = {
    "max_model_len": "a context of {:,} tokens",
    "max_num_seqs": "at most {:,} requests at once",
    "max_num_batched_tokens": "{:,} tokens a step",
    "gpu_memory_utilization": "{:g} of the memory",
    "mem_fraction_static": "{:g} of the memory",
    "weight_dtype": "{} weights",
    "kv_dtype": "{} KV",
    "kv_cache_memory": "no fixed KV memory",
    "enforce_eager": "CUDA graphs",
    "weight_offload": "all the weights on the GPUs",
    "kv_placement": "HiSparse",
    "redundant_experts": "{} redundant experts",
}


class Fix(NamedTuple):
    """One way to make the server start: in words, as a whole command, and its verdict, `yes` or `tight`."""

    change: str
    command: str
    verdict: str


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    """`predicted` is the start-up from scratch, and `startup` the same on the KV memory that was logged, if any.

    Both are None if the engine refuses the deployment, and `deployment` is None too if the layout cannot exist.

    The fields from `observed` on are for a running server: what it measured, the estimate for that load, what binds,
    all of that in words, and the single changes that raise its throughput.
    """

    deployment: Deployment | None
    engine: str
    startup: StartupLog | None
    predicted: StartupLog | None
    logged: dict[str, Quantity | float] = dataclasses.field(hash=False)
    verdict: str
    cause: str | None
    fixes: tuple[Fix, ...]
    notes: tuple[str, ...]
    observed: dict[str, Quantity | float] = dataclasses.field(default_factory=dict, hash=False)
    expected: Estimate | None = None
    limit: str | None = None
    summary: str | None = None
    speedups: tuple[Speedup, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON would hold them."""
        lists = {name: [each._asdict() for each in getattr(self, name)] for name in ("fixes", "speedups")}
        fields: dict[str, Any] = jsonable(vars(self) | lists)
        return fields

    def to_rows(self) -> list[Row]:
        """Flat dicts for a table: one for each fix or speed-up, or one in all if there is none."""
        found = {"engine": self.engine, "verdict": self.verdict, "cause": self.cause, "logged": self.logged}
        running = {"observed": self.observed, "limit": self.limit, "summary": self.summary} if self.observed else {}
        rows = [{"fix": fix._asdict()} for fix in self.fixes] + [{"speedup": it._asdict()} for it in self.speedups]
        rows = rows or [{"fix": dict.fromkeys(Fix._fields)}]
        return [flat({**found, **running, **row, "notes": " ".join(self.notes)}) for row in rows]

    def explain(self, detail: Detail = "normal") -> Derivation:
        """The working of `startup`."""
        if self.startup is None:
            raise KvmathError(f"there is no start-up to explain: {self.cause}")
        return self.startup.explain(detail)

    def _tables(self) -> list[Table]:
        title = self.engine + (f": {label(self.deployment)}" if self.deployment else "")
        ours = {name: getattr(self.predicted, name, None) for name in _FIGURES}
        if self.predicted and len(set(ends := self.predicted.available_kv_range)) > 1:
            ours["available_kv"] = "{} ({} to {})".format(self.predicted.available_kv, *ends)
        columns: dict[str, dict[str, Any]] = (
            {"logged": self.logged, "predicted": ours} if self.logged else {"predicted": ours}
        )
        rows = [(name, *(column.get(name) for column in columns.values())) for name in _FIGURES]
        rows = [row for row in rows if any(cell is not None for cell in row[1:])]
        verdict = f"Verdict: {self.verdict}. {self.cause or ''}".strip()
        fixes = [
            Table(f"{place}. With {fix.change}: {fix.verdict}", commands=[fix.command])
            for place, fix in enumerate(self.fixes, 1)
        ]
        notes = [Table("Notes", notes=self.notes)] if self.notes else []
        return [Table(title, rows, ["", *columns] if rows else ()), Table(verdict), *fixes, *self._speed(), *notes]

    def _speed(self) -> Iterator[Table]:
        if self.summary:
            yield side_by_side(self.observed, self.expected, "As it runs")
            yield Table(f"Limit: {self.limit or 'not known'}. {self.summary}")
        for place, (change, command, gain, tpot) in enumerate(self.speedups, 1):
            yield Table(
                f"{place}. With {change}: about {gain:.2f}× the throughput, at a TPOT of {tpot}", commands=[command]
            )
        if self.expected and not self.speedups:
            yield Table("No single change on these GPUs is estimated to raise its throughput.")


def diagnose(
    source: str | os.PathLike[str],
    *,
    model: Model | Source | None = None,
    hardware: Hardware | Source | None = None,
    engine: str | None = None,
    metrics: Metrics | None = None,
) -> Diagnosis:
    """Whether a launch line or a start-up log of vLLM or SGLang starts, why not, and the cheapest changes that do.

    `source` is the text, or a file of up to 256 MiB. It is parsed and never run. `model` and `engine` (a release,
    such as "vllm 0.19") override what it says, and `hardware` is needed unless it names the GPU.

    `metrics` asks why a running server is slow. It is a /metrics page, two of them (before and after), or a
    benchmark's result, each as text or a path. A log's own stats lines serve too.

    >>> found = diagnose("vllm serve Qwen/Qwen3-32B --max-model-len 16K", hardware="rtx-5090")
    >>> found.verdict, found.fixes[0].change
    ('no', 'int4 weights')
    """
    if not isinstance(source, str) or _PATH.fullmatch(source[:4096]) or os.path.isfile(source[:4096]):
        path = as_path(source)
        return diagnose_text(read_text(path, LARGEST_LOG), model, hardware, engine, metrics, path.parent)
    return diagnose_text(source, model, hardware, engine, metrics)


def diagnose_text(
    text: str,
    model: Model | Source | None,
    gpu: Hardware | Source | None,
    engine: str | None,
    metrics: Metrics | None = None,
    folder: Path | None = None,
) -> Diagnosis:
    if len(text) > LARGEST_LOG:
        raise KvmathError(f"the text is larger than the limit of {LARGEST_LOG >> 20} MiB")
    pasted = read_pasted(text, folder)
    telemetry = pasted.stats if metrics is None else read_metrics(metrics)
    if telemetry and telemetry.engine not in (None, pasted.engine):
        raise KvmathError(f"metrics: are {telemetry.engine}'s, but the text is {pasted.engine}'s")
    if telemetry and not pasted.error and not (pasted.log and pasted.log.stop):
        pasted = pasted.running(telemetry)
    launch = Launch(pasted, model, hardware_of(gpu, text), engine)
    if str(launch.settings.get(launch.pasted.dialect.settings["max_model_len"])) in ("auto", "-1"):
        launch.setup = Remedies(launch.setup, launch.engine, Findings(launch).verdict).longest_context()
    findings = Findings(launch)
    verdict, cause = findings.finding()
    remedies = Remedies(findings.first_step(), launch.engine, findings.verdict)
    if launch.bad_layout:
        found = remedies.layouts(launch.gpus)
    elif verdict != "yes" and (findings.is_about_sizes or launch.mistakes):
        found = remedies.cheapest_first(tight=verdict == "tight")
    else:
        found = []
    if findings.works_if_freed and not any(remedy.deployment == findings.first_step() for remedy in found):
        found = [Remedy(launch.setup, "yes"), *(r for r in found if r.deployment.gpus == launch.gpus)]
    commands = {launch.command(remedy.deployment): remedy for remedy in found}
    startup, predicted = (
        launch.engine.log(one.view.deployment) if one else None for one in (findings.startup, findings.predicted)
    )
    notes = [*launch.notes, *(startup.notes if startup else launch.engine.notes())]
    if (failure := findings.startup and findings.startup.late_failure) and failure in (cause or ""):
        notes = [note for note in notes if failure not in note]
    diagnosis = Diagnosis(
        deployment=None if launch.bad_layout else findings.setup,
        engine=launch.engine.name,
        startup=startup,
        predicted=predicted,
        logged={name: figure(name, value) for name, value in findings.figures.items()},
        verdict=verdict,
        cause=cause,
        fixes=tuple(Fix(_in_words(launch, r.deployment), command, r.verdict) for command, r in commands.items()),
        notes=tuple(dict.fromkeys(notes)),
    )
    if not telemetry:
        return diagnosis
    speed = Speed(launch, findings, telemetry)
    faster = speed.speedups() if verdict == "yes" else ()  # one that ran out of memory needs its fixes first
    return dataclasses.replace(
        diagnosis,
        notes=tuple(dict.fromkeys([*diagnosis.notes, *speed.notes, *(speed.expected.notes if speed.expected else ())])),
        observed=observed(telemetry),
        expected=speed.expected,
        limit=speed.limit,
        summary=speed.summary,
        speedups=tuple(Speedup(_in_words(launch, to), launch.command(to), gain, tpot) for to, gain, tpot in faster),
    )


def _in_words(launch: Launch, setup: Deployment) -> str:
    changed, gpus = changes(launch.setup, setup), setup.gpus
    words = [mistake.change for mistake in launch.mistakes if mistake.change]
    if launch.needs_fp8_checkpoint(setup):
        words.append("an fp8 checkpoint")
        changed.pop("weight_dtype", None)
    words += [text.format(changed[name]) for name, text in _CHANGES.items() if name in changed]
    if launch.bad_layout or changed.keys() & set(LAYOUT):
        words.append(f"{layout_text(setup)} on {gpus} GPU{'s' if gpus > 1 else ''}")
    words = words or ["the other processes on the GPU stopped"]  # the one fix that leaves the line as it is
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
