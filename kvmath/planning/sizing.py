"""The fewest GPUs of one type that serve a load within percentile limits.

A closed loop at the mean lengths picks the layouts worth trying, the formulas size them, and the simulator confirms.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._core.errors import KvmathError
from .._core.records import call_of
from .._core.search import last_within
from .._core.terms import plain
from .._core.units import measured
from ..serving.conversations import MOST_SESSIONS
from ..serving.forecast import Forecast, forecast
from ..serving.open_loop import MARGINAL
from ..serving.question import Latencies, Load, Servers, calibrations_at_ends
from ..serving.replay import replay
from ..serving.trace import Trace
from ..serving.workloads import Sessions
from ..specs.placement import HiSparse
from .layouts import scaled
from .pairs import disaggregated
from .search import (
    MOST_GPUS,
    Candidate,
    Search,
    Side,
    candidates_of,
    deployed,
    discount,
    gpus_of,
    layouts,
    settings_for,
)

_WIDTHS = (8, 16, 32, 64)  # of one server; each is tried only if the last leaves something to gain
_TRIED, _PLAYED = 5, 3  # the most aggregated layouts of a width that are sized by formula, and of all, by simulator
_IDLE = 0.03  # a utilization below which more servers would not shorten a latency
_TURNS, _TURNS_EACH = 10_000, 8  # that a replay of sessions needs: in all, and of each session
_SESSIONS, _SEEDS = 256, 8  # fewer sessions are played with more seeds, up to so many
_KEPT = 0.9  # of the requests that a pool holds, the share that it must keep under a longer max_model_len


class Sized(NamedTuple):
    """Some servers under the load. `latencies` has its percentiles: the forecast's, or the worst replay's."""

    sides: tuple[Side, ...]
    servers: Servers
    forecast: Forecast
    latencies: Latencies

    @property
    def order(self) -> tuple[int, float]:
        """Fewer GPUs, then the simpler."""
        return gpus_of(self.sides), -discount(self.sides)


class Sizer:
    """`rate` is the load's, or a first guess at it. `search.gpus` is the most that a fleet may have."""

    def __init__(self, search: Search, load: Load, rate: float, percentile: float) -> None:
        self.search, self.load, self._rate, self.percentile = search, load, rate, percentile
        self.candidates: list[Candidate] = []
        self.tried: dict[tuple[Side, ...], Sized] = {}
        self.refusal = ""  # a forecast's last
        self._options = {
            "engine": search.engine.name,
            "calibration": search.calibration.spec,
            "acceptance_length": plain(search.load.acceptance_length),
        }
        self._settings = functools.cache(_settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sizer, (self.search, self.load, self._rate, self.percentile)

    def fleets(self) -> Iterator[Sized]:
        """The best aggregated fleet, and the best disaggregated one if that takes fewer GPUs."""
        found: list[Sized] = []
        for narrower, width in itertools.pairwise((0, *_WIDTHS)):
            views = layouts(self.search._replace(gpus=min(width, self.search.gpus)))
            added = candidates_of((view for view in views if view.gpus > narrower), self.search)
            self.candidates += added
            found = sorted([*found, *self._aggregated(added)], key=lambda sized: sized.order)
            wanted = found[0].servers.gpus if found else math.inf
            widest = 32 if self.search.base.experts else 8 if found else 16  # only experts gain much from more
            if self.candidates and (width >= widest or wanted < 2 * width):
                break
        if best := self._confirmed(found, self.search.gpus):
            yield best
        if "disaggregated" not in self.search.exclude:
            most = best.servers.gpus - 1 if best else self.search.gpus
            pairs = sorted(self._disaggregated(min(most + 1, _WIDTHS[-1])), key=lambda sized: sized.order)
            if pair := self._confirmed(pairs, most):
                yield pair

    def at_slow_end(self, sized: Sized) -> Sized | None:
        """As many of the same servers as hold, if every step is at the slow end of its range."""
        _, slow = calibrations_at_ends(call_of(sized.forecast).specs["question"], sized.forecast.hit_rate)
        search = self.search._replace(calibration=slow, gpus=MOST_GPUS)
        sizer = Sizer(search, self.load, self._rate, self.percentile)
        enough = sizer._least(sized.sides, sizer._by_formula, MOST_GPUS)
        return enough and sizer._least(enough.sides, sizer._by_simulator, MOST_GPUS)

    def _aggregated(self, candidates: list[Candidate]) -> Iterator[Sized]:
        """The most promising are sized, until the rest would need more GPUs than one that is found."""
        guesses = [(Side(one, math.ceil(copies)),) for one in candidates if (copies := self._copies_needed(one))]
        fewest = math.inf
        for guess in sorted(guesses, key=lambda sides: gpus_of(sides) / discount(sides))[:_TRIED]:
            if gpus_of(guess) <= fewest and (sized := self._least(guess, self._by_formula, self.search.gpus)):
                if not isinstance(self.load, Trace):  # whose bursts may well suit a wider server
                    fewest = min(fewest, sized.servers.gpus)
                yield sized

    def _copies_needed(self, candidate: Candidate) -> float | None:
        """A first guess. None if it misses a limit even when idle."""
        timing, search = candidate.alone.timing, self.search
        within = timing.tpot <= search.tpot
        if "aggregated" in search.exclude or timing.ttft > search.ttft or not within.any():
            return None
        rate = min(timing.throughput[within].max(), MARGINAL * timing.throughput.max()) / search.load.output_tokens
        contexts = self.load.count if isinstance(self.load, Sessions) and not search.tier else 0
        return float(max(self._rate / rate, contexts / (candidate.alone.held * candidate.view.dp)))

    def _disaggregated(self, gpus: int) -> Iterator[Sized]:
        """The pairs that do best on these GPUs in a closed loop, one of them with TTFT to spare for a long tail."""
        search, most = self.search._replace(gpus=gpus), self.search.gpus
        pairs = sorted(disaggregated(self.candidates, self.candidates, search), key=lambda pair: -pair.score)
        quick = [pair for pair in pairs if pair.ttft <= search.ttft / 4]
        for pair in dict.fromkeys(pairs[:1] + quick[:1]):
            growth = self._rate * plain(search.load.output_tokens) / pair.throughput
            sized = self._least(
                tuple(Side(one, math.ceil(growth * n)) for one, n in pair.sides), self._by_formula, most
            )
            for side in 0, 1:  # one side may still have servers to spare
                sized = sized and self._least(sized.sides, self._by_formula, most, only=side)
            if sized:
                yield sized

    def _confirmed(self, shortlist: list[Sized], most_gpus: int) -> Sized | None:
        """They come best first by formula. The simulator may add servers, and then the next may be better."""
        best = None
        for sized in shortlist[:_PLAYED]:
            if sized.servers.gpus <= most_gpus and (found := self._least(sized.sides, self._by_simulator, most_gpus)):
                best, most_gpus = found, found.servers.gpus - 1
        return best

    def _least(
        self, guess: tuple[Side, ...], holds: Callable[[Sized], bool], most_gpus: int, only: int | None = None
    ) -> Sized | None:
        """The fewest servers that hold, with the sides grown in proportion, or `only` one of them."""
        start = max(copies for _, copies in guess) if only is None else guess[only].copies
        most = start * most_gpus // gpus_of(guess) if only is None else start

        def sized(number: int) -> Sized | None:
            sides = tuple(
                Side(candidate, math.ceil(copies * number / start) if only in (None, place) else copies)
                for place, (candidate, copies) in enumerate(guess)
            )
            return self._under_load(sides) if number and gpus_of(sides) <= most_gpus else None

        def fails(number: int) -> bool:
            return not ((found := sized(number)) and holds(found))

        too_few, enough, stride = 0, min(start, most), 1
        while fails(enough):
            if enough >= most or not (found := sized(enough)) or self._is_idle(found.forecast):
                return None
            too_few, enough, stride = enough, min(enough + stride, most), 2 * stride
        while not too_few and enough > stride and not fails(enough - stride):
            enough, stride = enough - stride, 2 * stride
        return sized(last_within(fails, too_few or max(enough - stride, 0), enough) + 1)

    def _is_idle(self, served: Forecast) -> bool:
        """Then no number of these servers would do. Bursts can be ten times the mean."""
        idle = _IDLE / 10 if isinstance(self.load, Trace) else _IDLE
        return served.utilization < idle and served.hit_rate > plain(self.search.load.prefix_hit) - 0.05

    def _under_load(self, sides: tuple[Side, ...]) -> Sized | None:
        if sides not in self.tried:
            settings = self._settings(tuple(side.candidate for side in sides))
            if sides[-1].candidate.view.placement and self.search.tier:  # whatever their number, they share the tier
                settings = [*settings[:-1], settings[-1] | {"kv_placement": HiSparse(self.search.tier)}]
            servers = deployed(sides, settings)
            try:
                served = forecast(servers, self.load, **self._options_for(sides))
            except KvmathError as error:  # the requests are too long for it
                self.refusal = str(error)
                return None
            self.tried[sides] = Sized(sides, servers, served, served)
        return self.tried[sides]

    def _options_for(self, sides: tuple[Side, ...]) -> dict[str, Any]:
        """A tier that holds HiSparse's history keeps no prefixes."""
        return self._options | {"tier": None if sides[-1].candidate.view.placement else self.search.tier}

    def _by_formula(self, sized: Sized) -> bool:
        served = call_of(sized.forecast).result
        return bool(
            served.status == "steady"
            and served.tpot <= self.search.tpot
            and served.least_ttft(self.percentile) <= self.search.ttft
        )

    def _by_simulator(self, sized: Sized) -> bool:
        """A trace needs only its replay to hold, short of overload."""
        if sized.forecast.status == "overloaded" if isinstance(self.load, Trace) else not self._by_formula(sized):
            return False
        if sized.latencies is sized.forecast:
            played = []
            for one in self._played(sized):
                played.append(one)
                if self._over_limits(one) > 1:
                    break
            worst = max(played, key=self._over_limits, default=sized.forecast)
            self.tried[sized.sides] = sized = sized._replace(latencies=worst)
        return self._over_limits(sized.latencies) <= 1

    def _over_limits(self, served: Latencies) -> float:
        """The larger of its percentiles, each as a share of its limit."""
        limits = (served.ttft_at, self.search.ttft), (served.tpot_at, self.search.tpot)
        shares = (getattr(at(self.percentile), "magnitude", 0) / limit for at, limit in limits if limit < math.inf)
        return max(shares, default=0)

    def _played(self, sized: Sized) -> Iterator[Latencies]:
        """Sessions play for an hour at most, unless each needs longer. Few sessions differ much from seed to seed."""
        servers, load, options = sized.servers, self.load, self._options_for(sized.sides)
        if isinstance(load, Trace):
            yield replay(servers, load, **options)
        elif isinstance(load, Sessions):
            least, rate = _TURNS_EACH * load.count, call_of(sized.forecast).result.rate
            seconds = max(min(_TURNS / rate, 3600), least / rate)
            if load.count > MOST_SESSIONS:  # a part of the servers stands for all, with its part of the tier
                part = tuple(Side(one, max(n * MOST_SESSIONS // 2 // load.count, 1)) for one, n in sized.sides)
                share = max(few.copies / every.copies for few, every in zip(part, sized.sides, strict=True))
                servers = deployed(part, self._settings(tuple(side.candidate for side in part)))
                load = load.replace(count=math.ceil(share * load.count))
                options["tier"] = options["tier"] and scaled(options["tier"], share)
            for seed in range(min(math.ceil(_SESSIONS / load.count), _SEEDS)):
                yield replay(servers, load, duration=measured(seconds, "s"), seed=seed, **options)


def _settings(candidates: tuple[Candidate, ...]) -> list[dict[str, Any]]:
    decoder = candidates[-1].decoder if len(candidates) > 1 else candidates[-1].alone
    return settings_for(candidates, math.ceil(_KEPT * decoder.held), limited=False)
