"""Latencies of requests played one by one through a scheduler."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._core.arguments import Measure, single, whole
from .._core.calls import Call
from .._core.derivation import Derivation, Detail, derive
from .._core.errors import KvmathError, one_of
from .._core.records import Field, Measured, call_of
from .._core.unit_names import readable
from .._core.units import Quantity, measured
from ..specs.calibration import Calibration
from ..specs.loading import Source
from ..specs.tier import Tier
from .conversations import MOST_SESSIONS, play_sessions
from .forecast import forecast_of
from .open_loop import MARGINAL
from .playback import play_trace, play_traffic
from .played import Played
from .question import Latencies, Load, Question, Servers, question_of, unit_of
from .simulator import ROUTERS
from .trace import Trace
from .workloads import Sessions, Traffic

_MOST_REQUESTS = 5_000_000
_USUAL_REQUESTS, _FOR_EACH_RANK, _MOST_BY_DEFAULT = 10_000, 2_000, 200_000


class Replay(Latencies):
    """Estimates from requests played through a model of the scheduler. `ttft` and `tpot` are means over requests."""

    __slots__ = ("_throughputs",)

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._throughputs: list[float] = []

    requests = Field[int]("played", kind=int)
    running = Field[float]("requests decoding at once, on average", kind=float)
    hit_rate = Field[float]("of prompt tokens, found in a cache", kind=float)
    throughput = Measured("token/s", "of output, on all the servers")
    total_throughput = Measured("token/s", "of prompts, cached or not, and output")
    ttft = Measured("s")
    tpot = Measured("s")
    user_speed = Measured("token/s", "a request's output over its whole latency")

    def explain(self, detail: Detail = "normal") -> Derivation:
        """A replay has no formulas to show. `forecast` has them, on the same step times."""
        return derive([], ["These are statistics of the requests played; forecast() shows the working."], detail)

    def _at(self, name: str, percentile: float) -> Quantity:
        return measured(float(np.percentile(getattr(self._call.result, f"{name}s"), percentile)), unit_of(name))

    def _with_other_seeds(self) -> list[float]:
        """Its throughput and theirs, in order. A long replay varies little, so it gets only one more."""
        call = self._call
        if not self._throughputs:
            found = [call.result.throughput]
            for later in range(1, 5 if self.requests < _USUAL_REQUESTS else 2):
                try:
                    found.append(
                        _conversed(**call.specs, **call.numbers | {"seed": call.numbers["seed"] + later}).throughput
                    )
                except KvmathError:  # nothing was answered
                    found.append(0)
            self._throughputs = sorted(found)
        return self._throughputs

    def _notes(self) -> Iterator[str]:
        load, played = self._question.load, self._call.result
        if isinstance(load, Traffic):
            if (utilization := forecast_of(self._question).utilization) > 1:
                yield f"The rate is {utilization:.3g} times the highest, so TTFT grows with the requests played."
            elif utilization > MARGINAL or played.running > played.requests / 20:
                yield "The queues may not have settled; play more requests, or try another seed."
            if load.arrivals == "bursty":
                yield "This draws Poisson arrivals, with none of the trace's bursts; replay the trace itself."
        if isinstance(load, Sessions):
            least, *_, most = (readable(rate, "token/s") for rate in self._with_other_seeds())
            yield f"With {len(self._throughputs)} seeds, the throughput is from {least} to {most}."
        yield from super()._notes()


def replay(
    servers: Servers,
    traffic: Load,
    *,
    duration: Measure | None = None,
    router: str | None = None,
    requests: int | str | None = None,
    seed: int = 0,
    tier: Tier | Source | None = None,
    engine: str | None = None,
    max_num_seqs: int | str | None = None,
    max_num_batched_tokens: int | str | None = None,
    acceptance_length: float | None = None,
    calibration: Calibration | Source | None = None,
) -> Replay:
    """Play a trace, `Sessions` or draws from `Traffic` through continuous batching on `forecast`'s step times.

    `requests` is how many to play: by default a whole trace, or 10,000 draws (2,000 for each DP rank, if that is more).
    Of draws, the first tenth and the last twentieth only fill and drain the servers, and are not measured.

    Sessions are played for a `duration`, an hour by default.

    The `router` picks a DP rank: `sticky`, `prefix-aware`, `least-loaded` or `round-robin`. The default is `sticky`
    where prompts have prefixes, and otherwise `least-loaded`, as in vLLM's own DP.

    >>> from kvmath import Deployment, Traffic
    >>> load = Traffic(rate="5 /s", input_tokens=2000, output_tokens=200)
    >>> played = replay(Deployment("llama-3.1-8b", "h100"), load, requests=1000)
    >>> played.ttft < played.ttft_at(95) < 4 * played.ttft
    True
    """
    limits = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": max_num_batched_tokens}
    question = question_of(servers, traffic, tier, engine, acceptance_length, calibration, **limits)
    specs = {"question": question, "router": one_of("router", "sticky" if router is None else router, ROUTERS)}
    seed = whole("seed", seed, least=0)
    if isinstance(traffic, Sessions):
        if requests is not None:
            raise KvmathError("requests: sessions are played for a duration")
        whole("count", traffic.count, most=MOST_SESSIONS)
        return Replay(Call(_conversed, specs, {"duration": _seconds(question, duration), "seed": seed}))
    if duration is not None:
        raise KvmathError("duration is for Sessions; give other loads a number of requests")
    ranks = question.cluster.decode.view.dp
    usual, most = min(max(_USUAL_REQUESTS, _FOR_EACH_RANK * ranks), _MOST_BY_DEFAULT), _MOST_REQUESTS
    if isinstance(traffic, Trace):
        usual, most = len(traffic), min(len(traffic), most)
    count = whole("requests", usual if requests is None else requests, most=most)
    return Replay(Call(_played, specs, {"requests": count, "seed": seed}))


def _seconds(question: Question, duration: Measure | None) -> float:
    seconds = single("duration", "1 h" if duration is None else duration, "s")
    if (turns := seconds * call_of(forecast_of(question)).result.rate) > _MOST_REQUESTS:
        raise KvmathError(f"duration: that is about {turns:,.0f} turns, and a replay plays at most {_MOST_REQUESTS:,}")
    return seconds


def _played(*, question: Question, router: str, requests: int, seed: int) -> Played:
    _, cluster, load, longest, _ = question
    if isinstance(load, Trace):
        return play_trace(cluster, load, longest, load.arrivals[:requests], router)
    assert isinstance(load, Traffic)
    return play_traffic(cluster, load, longest, requests, router, seed)


def _conversed(*, question: Question, router: str, duration: float, seed: int) -> Played:
    assert isinstance(question.load, Sessions)
    return play_sessions(question.cluster, question.load, question.longest, (0, duration), router, seed)
