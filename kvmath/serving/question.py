"""What a forecast and a replay share: their arguments, their percentiles and their notes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.arguments import real
from .._core.errors import KvmathError, shown
from .._core.export import flat, jsonable
from .._core.records import Record, inputs_text
from .._core.search import largest
from .._core.tables import Table
from .._core.unit_names import plain_digits
from .._core.units import Quantity
from ..engines import engine_of
from ..engines.startup import Startup
from ..specs.calibration import Calibration, Constants, load_calibration
from ..specs.deployment import Deployment, Disaggregated, label, with_settings
from ..specs.hardware_views import TierView
from ..specs.loading import Source, load_tier
from ..specs.spec import assumptions
from ..specs.tier import Tier
from . import histogram
from .agents import kept_within
from .caveats import assumed_acceptance_note, checked_acceptance, doubt, server_notes
from .cluster import Cluster
from .playback import lengths_of
from .server import pairing_refusal, servers_of, views_of
from .trace import Trace
from .workloads import Sessions, Traffic

Servers: TypeAlias = Deployment | Disaggregated
Load: TypeAlias = Traffic | Sessions | Trace

_PERCENTILES = 50, 90, 95, 99
_MOST_TOO_LONG = 1  # percent of the requests


class Question(NamedTuple):
    """Servers that start, and their load."""

    servers: Servers
    cluster: Cluster
    load: Load
    longest: int  # tokens, at which the few longer requests are cut short
    notes: list[str]


def question_of(
    servers: Servers,
    load: Load,
    tier: Tier | Source | None = None,
    engine: str | None = None,
    acceptance_length: float | None = None,
    calibration: Calibration | Source | None = None,
    **settings: Any,
) -> Question:
    """It refuses servers that do not start, or that cannot take the requests."""
    if isinstance(servers, Disaggregated):
        servers = Disaggregated(*(with_settings(side, **settings) for side in (servers.prefill, servers.decode)))
    else:
        servers = with_settings(servers, **settings)
    (sender, view), chosen, c = views_of(servers), engine_of(engine), Constants.of(load_calibration(calibration))
    lengths = request_lengths(load)
    usual, longest = long_request(lengths), int(np.ceil(lengths[0].max()))
    workload = load.workload if isinstance(load, Sessions) else None
    longest = workload.max_context if workload else longest
    limit = min(view.args.max_model_len or longest, view.model.max_context or longest)
    prefill, decode = servers_of(chosen, sender, view, c, min(longest if workload else usual, limit))
    if workload and not (prefill.fits and decode.fits):  # no setting holds its longest context, so serve the usual one
        prefill, decode = servers_of(chosen, sender, view, c, min(usual, limit))
    if sender and (reason := pairing_refusal(prefill, decode)):
        raise KvmathError(f"{chosen.name} cannot pair these servers: {reason}")

    acceptance, notes = checked_acceptance(acceptance_length, view.draft_tokens), []
    for startup in dict.fromkeys((prefill.startup, decode.startup)):
        name = label(startup.view.deployment)
        if startup.refusal:
            raise KvmathError(f"{chosen.name} does not run {name}: {startup.refusal}")
        if startup.at(longest).fits:
            continue
        if not (longest := _longest_taken(startup, longest)):
            raise KvmathError(f"{name} has no room for a request; `kvmath fit` says what would")
        cause = "the model's limit" if longest == view.model.max_context else f"the most that {name} takes"
        if workload and isinstance(load, Sessions):
            load = kept_within(load, longest)
            notes = [f"The workload's contexts would pass {longest:,} tokens, {cause}, so they start again there."]
            continue
        percent = 100 * float(lengths[1] @ (lengths[0] > longest))
        problem = f"{plain_digits(percent, 2)}% of requests are longer than {longest:,} tokens, {cause}"
        if percent > _MOST_TOO_LONG:
            raise KvmathError(problem)
        notes = [f"{problem}. A server would refuse them or stop them there; here they are cut short."]
    if view.draft_tokens and acceptance_length is None:
        notes.append(assumed_acceptance_note(acceptance))
    handling = float(load.handling.magnitude) if isinstance(load, Sessions) else 0
    cluster = Cluster(prefill, decode, None if tier is None else TierView.of(load_tier(tier)), acceptance, handling)
    return Question(servers, cluster, load, longest, notes)


def calibrations_at_ends(question: Question, hit_rate: float) -> tuple[Constants, Constants]:
    """With every step at the fast end of its range, and at the slow end."""
    (prefill, decode, *_), c = question.cluster, question.cluster.decode.calibration.spec
    ends = doubt(decode.view, c, hit_rate, None if prefill is decode else prefill.view)
    fast, slow = (Constants.of(c.replace(step_scale=max(c.step_scale * factor, 0.1))) for factor in ends)
    return fast, slow


def with_calibration(question: Question, c: Constants) -> Question:
    prefill, decode, *_ = cluster = question.cluster
    other = prefill.with_calibration(c)
    cluster = cluster._replace(prefill=other, decode=decode.with_calibration(c) if cluster.disaggregated else other)
    return question._replace(cluster=cluster)


def _longest_taken(startup: Startup, most: int) -> int:
    return largest(lambda length: startup.at(length).fits, most)


def request_lengths(load: Load) -> tuple[histogram.Array, histogram.Array]:
    """Prompt and answer together, and the share of requests at each such length."""
    if not isinstance(load, Load):
        given = "Deployment" if isinstance(load, Deployment) else shown(load)
        raise KvmathError(f"traffic: needs Traffic(...), Sessions(...) or a trace from load_trace, not {given}")
    weights, new, cached, _, outputs = lengths_of(load)
    if isinstance(load, Trace):
        return new + outputs, weights
    return np.add.outer(new + cached, outputs).ravel(), np.outer(weights, histogram.WEIGHTS).ravel()


def long_request(lengths: tuple[histogram.Array, histogram.Array]) -> int:
    """The length that servers must take: that of all but one request in a hundred."""
    order = np.argsort(lengths[0])
    place = np.searchsorted(np.cumsum(lengths[1][order]), 1 - _MOST_TOO_LONG / 100)
    return int(np.ceil(lengths[0][order[place]]))


class Latencies(Record):
    """A record whose call has a `question`."""

    __slots__ = ()

    @property
    def _question(self) -> Question:
        question: Question = self._call.specs["question"]
        return question

    def ttft_at(self, percentile: float) -> Quantity | None:
        """The time to the first token that this percentage of requests beat: `ttft_at(95)`."""
        return self._at("ttft", checked_percentile(percentile))

    def tpot_at(self, percentile: float) -> Quantity | None:
        """Likewise for a request's mean time between tokens."""
        return self._at("tpot", checked_percentile(percentile))

    def user_speed_at(self, percentile: float) -> Quantity | None:
        """The output speed that this percentage of requests fall below, so the slow tail is `user_speed_at(10)`."""
        return self._at("user_speed", checked_percentile(percentile))

    def _at(self, name: str, percentile: float) -> Quantity | None:
        raise NotImplementedError

    def _percentiles(self) -> dict[str, Quantity | None]:
        return {f"{name}_p{p}": self._at(name, p) for name in ("ttft", "tpot") for p in _PERCENTILES}

    def to_dict(self) -> dict[str, Any]:
        """The fields and four percentiles as JSON would hold them. A quantity is its `value` in the base `unit`."""
        return {**super().to_dict(), **jsonable(self._percentiles())}

    def _columns(self) -> dict[str, Any]:
        (_, decode, tier, *_), servers = self._question.cluster, views_of(self._question.servers)
        columns = servers[1].columns() | {"engine": decode.engine.name, "tier": tier and tier.spec.name}
        if servers[0]:
            columns |= {f"prefill_{name}": value for name, value in servers[0].columns().items()}
        times = {f"{name}_s": getattr(time, "magnitude", None) for name, time in self._percentiles().items()}
        return columns | flat(_inputs(self._question.load)) | super()._columns() | times

    def _title(self) -> str:
        return f"{type(self).__name__} of {servers_text(self._question.servers)}: {load_text(self._question.load)}"

    def _tables(self) -> list[Table]:
        (table,), names = super()._tables(), ("ttft", "tpot")
        if self._at("ttft", 50) is None:
            return [table]
        times = [(name, getattr(self, name), *(self._at(name, p) for p in _PERCENTILES)) for name in names]
        others, header = [row for row in table.rows if row[0] not in names], [f"p{p}" for p in _PERCENTILES]
        return [Table(table.title, others), Table("", times, ["estimate", "mean", *header], table.notes)]

    def _notes(self) -> Iterator[str]:
        (_, (prefill, decode, tier, *_), load, _, notes), result = self._question, self._call.result
        yield from notes
        if isinstance(load, Trace):
            yield from load.notes
        elif isinstance(load, Sessions) and load.workload:
            yield from load.workload.notes
        elif isinstance(load, Traffic) and tier:
            yield "The tier changes nothing here, since Traffic states its own prefix_hit; give Sessions or a trace."
        by_prefix = self._call.specs.get("router", "sticky") in ("sticky", "prefix-aware")
        if by_prefix and result.hit_rate and prefill.view.dp > 1 and not isinstance(load, Traffic):
            yield "These hits take a router that sends a request to its prefix. vLLM's own DP routes by load alone."
        if tier:
            yield from assumptions(tier.spec, "capacity", "bandwidth_per_gpu", "total_bandwidth", "latency")
        yield from server_notes(prefill, decode, round(result.context), result.hit_rate)


def unit_of(name: str) -> str:
    return "token/s" if name == "user_speed" else "s"


def checked_percentile(given: object) -> float:
    """Below 1 is refused, since 0.95 is far likelier to mean p95."""
    return real("percentile (95 for p95)", given.strip("%pP ") if isinstance(given, str) else given, least=1, most=99.9)


def servers_text(servers: Servers) -> str:
    if isinstance(servers, Deployment):
        return label(servers)
    return f"{label(servers.prefill)} for prefill, and {label(servers.decode).rpartition(' on ')[2]} for decode"


def load_text(load: Load, swept: str = "") -> str:
    return inputs_text({name: value for name, value in _inputs(load).items() if name != swept})


def _inputs(load: Load) -> dict[str, Any]:
    if isinstance(load, Trace):
        return {"trace": load.name}
    if isinstance(load, Sessions):
        lengths = {name: histogram.mean_length(getattr(load, name)) for name in ("new_tokens", "output_tokens")}
        return {"sessions": load.count, "context": load.context, **lengths, "pause": load.pause}
    prompt, output = (histogram.mean_length(n) for n in (load.input_tokens, load.output_tokens))
    return {"rate": load.rate, "input_tokens": prompt, "output_tokens": output}
