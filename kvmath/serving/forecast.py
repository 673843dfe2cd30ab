"""Latencies and the highest rate under traffic or sessions, in closed form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.calls import Call, as_step
from .._core.dimensions import Count, PerSecond
from .._core.records import Field, MaybeMeasured, Measured
from .._core.tables import Table
from .._core.terms import Term, plain
from .._core.unit_names import readable
from .._core.units import Quantity, measured
from ..specs.calibration import Calibration
from ..specs.loading import Source
from ..specs.tier import Tier
from .conversations import MOST_SESSIONS, play_sessions
from .open_loop import FULLEST, Costs, HighestRates, Service, open_loop
from .playback import lengths_of, play_trace, play_traffic, with_trace_hits
from .played import Played
from .question import Latencies, Load, Question, Servers, calibrations_at_ends, question_of, unit_of, with_calibration
from .sessions import SessionLoop, Turns
from .step_table import Requests
from .trace import Trace
from .workloads import Sessions

_PLAYED, _MOST_PLAYED = 5_000, 100_000  # requests behind a percentile
_DISAGREE = 1.5  # times


class Forecast(Latencies):
    """Estimates for a steady state. Latencies include the queues, and are None if `status` is `overloaded`.

    Means come from formulas. Percentiles come from the simulator, which plays a few thousand requests when the first
    is asked for.

    `limit` is what sets `max_rate`: `prefill`, `decode`, `kv_cache` (room for running requests), `prefix_cache`,
    `max_num_seqs` or `transfer`.
    """

    __slots__ = ("_ends", "_played")

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._played: dict[bool, Played] = {}
        self._ends: list[Forecast] = []

    status = Field[str]()
    limit = Field[str]("what sets the highest rate")
    max_rate = Measured("1/s", "requests, on all the servers")
    utilization = Field[float]("of that rate", kind=float, explained=True)
    running = Field[float | None]("requests decoding at once", kind=float, explained=True)
    hit_rate = Field[float]("of prompt tokens, found in a cache", kind=float)
    throughput = Measured("token/s", "of output, on all the servers")
    total_throughput = Measured("token/s", "of prompts, cached or not, and output")
    ttft = MaybeMeasured("s")
    tpot = MaybeMeasured("s")
    user_speed = MaybeMeasured("token/s", "a request's output over its whole latency")

    @property
    def ends(self) -> tuple[Forecast, Forecast]:
        """The forecasts with every step at the fast end of its range, and at the slow end."""
        if not self._ends:
            ends = calibrations_at_ends(self._question, self.hit_rate)
            self._ends = [forecast_of(with_calibration(self._question, c)) for c in ends]
        return self._ends[0], self._ends[1]

    def _tables(self) -> list[Table]:
        *tables, last = super()._tables()
        ends = zip(("fast", "slow"), self.ends, strict=True)
        rows = [(name, end.status, end.max_rate, end.ttft, end.tpot) for name, end in ends]
        header = ["end of the range", "status", "max_rate", "ttft", "tpot"]
        return [*tables, last._replace(notes=()), Table("", rows, header, [*self._disagreement(), *last.notes])]

    def _disagreement(self) -> Iterator[str]:
        played, result = self._played.get(False), self._call.result
        means = [(getattr(played, name), getattr(result, name)) for name in ("ttft", "tpot")] if played else []
        if any(max(pair) > _DISAGREE * min(pair) for pair in means):
            ttft, tpot = (readable(simulated, "s") for simulated, _ in means)
            yield f"The percentiles are simulated. Trust their means, {ttft} and {tpot}, over the formulas'."

    @property
    def _too_many_to_play(self) -> bool:
        load = self._question.load
        return isinstance(load, Sessions) and load.count > MOST_SESSIONS

    def _at(self, name: str, percentile: float) -> Quantity | None:
        if self.status == "overloaded" or self._too_many_to_play:
            return None
        if (far_tail := percentile > 99) not in self._played:
            self._played[far_tail] = self._play(_PLAYED * 10 if far_tail else _PLAYED)
        time = float(np.percentile(getattr(self._played[far_tail], f"{name}s"), percentile))
        unit = unit_of(name)
        return measured(time, unit, _Simulated(f"{name}_p{percentile:g}", time, unit))

    def _play(self, least: int) -> Played:
        """The same steady state, with enough requests to fill the servers several times."""
        (_, cluster, load, longest, _), rate = self._question, self._call.result.met
        if isinstance(load, Sessions):
            end = max(least // 2, 5 * load.count) / plain(self._call.result.rate)
            return play_sessions(cluster, load, longest, (end / 3, end), "sticky", seed=0)
        count = min(max(least, round(20 * (self.running or 0))), _MOST_PLAYED)
        if isinstance(load, Trace) and load._block_tokens:
            gaps = np.random.default_rng(0).exponential(1 / rate, min(len(load), 4 * count))
            return play_trace(cluster, load, longest, np.cumsum(gaps), "sticky")
        steady = load.traffic() if isinstance(load, Trace) else load
        return play_traffic(cluster, steady.replace(rate=measured(rate, "1/s")), longest, count, "round-robin", seed=0)

    def _sections(self, traced: Service) -> Iterator[tuple[str, Term]]:
        for name, state in traced.highest.states.items():
            yield f"{name}, full", as_step(state.max_rate, "max_rate", "1/s")
        for name, queue in traced.queues.items():
            yield f"{name}, at this rate", as_step(queue.step, "step", "s")
            yield f"{name}, at this rate", as_step(queue.first_token, "first_token", "s")

    def _notes(self) -> Iterator[str]:
        outcome = self._call.result
        yield from _session_notes(outcome) if isinstance(outcome, Turns) else _traffic_notes(outcome)
        if self._too_many_to_play:
            yield f"There are no percentiles for more than {MOST_SESSIONS:,} sessions, as they take too long to play."
        if self._call.specs.get("arrivals") == "bursty":
            yield "Arrivals come in bursts, which this averages away: TTFT can be far longer. Use replay on the trace."
        yield from super()._notes()


def _traffic_notes(outcome: Service) -> Iterator[str]:
    utilization = plain(outcome.utilization)
    if outcome.status == "overloaded":
        yield f"The queue grows without end, so there is no latency. The rate is {utilization:,.1f} times the highest."
    elif outcome.status == "marginal":
        yield "So near capacity, a small error in the rate or a step's time is a large one in TTFT; check with replay."
        if utilization > FULLEST:
            yield f"The latencies are those at {FULLEST:.0%} of the highest rate, so expect worse."


def _session_notes(outcome: Turns) -> Iterator[str]:
    if cold := outcome.thrashing:
        yield (
            "There are two steady states: this warm one, and a thrashing one in which slow turns lose their prefixes, "
            f"with a hit rate of {cold.hit_rate:.0%}, a TTFT of {readable(plain(cold.ttft), 's')} and "
            f"{readable(plain(cold.user_speed), 'token/s')} a user. A cold start or a burst can tip it over."
        )
    loop, (on_gpus, in_tier, _) = outcome.loop, outcome.highest.weights
    if on_gpus < 0.99:
        restored = f", and its part of the tier {int(loop.all_hold):,}, which serves {in_tier:.0%} of turns"
        yield f"A rank's GPUs cache {int(loop.gpus_hold):,} of these contexts{restored if in_tier > 0.01 else ''}."
    if on_gpus + in_tier < 0.99 or outcome.status == "marginal":
        yield "Real contexts vary, so this is optimistic near the cliff, and rough past it; check with replay."
    yield "Assumed: every turn has the mean context, pauses have a long tail, and sessions are spread evenly."


class _Simulated(NamedTuple):
    """The origin of a percentile."""

    name: str
    time: float
    unit: str

    def roots(self) -> list[tuple[str, Term]]:
        return [("", as_step(Term("constant", self.time, (), "", self.unit), self.name, self.unit))]

    def caveats(self) -> list[str]:
        return ["A percentile is that of requests played through the simulator. The mean has a working."]


def forecast(
    servers: Servers,
    traffic: Load,
    *,
    tier: Tier | Source | None = None,
    engine: str | None = None,
    max_num_seqs: int | str | None = None,
    max_num_batched_tokens: int | str | None = None,
    acceptance_length: float | None = None,
    calibration: Calibration | Source | None = None,
) -> Forecast:
    """The highest rate, what sets it, and TTFT and TPOT with their queues, for `Traffic`, `Sessions` or a trace.

    Requests are dealt round robin to the DP ranks. `tier` keeps the prefixes that the GPUs evict. The batch limits
    are short for the deployment's. This is a steady state: for bursts and near capacity, use `replay`.

    >>> from kvmath import Deployment, Traffic
    >>> load = Traffic(rate="5 /s", input_tokens=2000, output_tokens=200)
    >>> served = forecast(Deployment("llama-3.1-8b", "h100"), load)
    >>> served.status, served.limit, served.ttft < served.ttft_at(95)
    ('steady', 'prefill', True)
    """
    limits = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": max_num_batched_tokens}
    return forecast_of(question_of(servers, traffic, tier, engine, acceptance_length, calibration, **limits))


def forecast_of(question: Question) -> Forecast:
    load, specs = question.load, dict[str, Any](question=question)
    if isinstance(load, Sessions):
        return Forecast(Call(_closed_loop, specs, {"sessions": load.count}))
    requests, held = lengths_of(load).cut_to(question.longest), None
    if isinstance(load, Trace):
        each, held = with_trace_hits(question.cluster, load, requests)
        requests, load = each.grouped(), load.traffic()
    specs |= {"requests": requests, "held": held, "arrivals": load.arrivals}
    return Forecast(Call(_open_loop, specs, {"rate": load.rate.magnitude}))


def _open_loop(
    *, question: Question, requests: Requests, held: float | None, arrivals: str, rate: PerSecond
) -> Service:
    costs, variation = Costs(question.cluster, requests, held), 0 if arrivals == "even" else 1
    return open_loop(HighestRates(costs, requests.weights, variation, traced=type(rate) is Term), rate)


def _closed_loop(*, question: Question, sessions: Count) -> Service:
    assert isinstance(question.load, Sessions)
    streams = sessions if question.load.in_parallel == 1 else sessions * question.load.in_parallel
    return SessionLoop(question.cluster, question.load).solve(streams)
