"""The cheapest GPU types, layouts and counts for a load."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.arguments import Measure, whole
from .._core.errors import KvmathError, shown
from .._core.export import jsonable
from .._core.progress import progress
from .._core.records import call_of
from .._core.tables import Table
from .._core.terms import plain
from .._core.units import Quantity
from ..formulas.cost import price_of, rated_power
from ..serving import histogram
from ..serving.agents import kept_within
from ..serving.caveats import assumed_acceptance_note
from ..serving.forecast import Forecast
from ..serving.question import Load, checked_percentile, load_text, long_request, request_lengths
from ..serving.server import Workload
from ..serving.trace import Trace
from ..serving.workloads import LONGEST, Sessions
from ..specs.calibration import Calibration
from ..specs.deployment import Deployment, Disaggregated
from ..specs.hardware import Hardware
from ..specs.loading import Source, load_hardware, load_model
from ..specs.model import Model
from ..specs.tier import Tier
from .layouts import servers_layout
from .options import Option, Options
from .search import MOST_GPUS, Choice, assumed_chance, search_of
from .sizing import Sized, Sizer
from .why_not import beyond_context, why_none


@dataclass(frozen=True, repr=False, eq=False)
class FleetOption(Option):
    """An `Option` that was sized for traffic. Its `ttft` and `tpot` are at the fleet's percentile."""

    _sized: Sized
    _sizer: Sizer

    @property
    def _percentile(self) -> float:
        return self._sizer.percentile

    @functools.cached_property
    def gpus_high(self) -> int | None:
        """The GPUs that this layout takes at the slow end of the range. None if no number then meets the limits."""
        slow = self._sizer.at_slow_end(self._sized)
        return None if slow is None else max(slow.servers.gpus, self.gpus)

    @property
    def power(self) -> Quantity | None:
        """The GPUs' rated power, if their spec gives it."""
        sides = [view.deployment for view, _ in self._roles]
        return None if self.decode.hardware.power is None else rated_power(*sides)

    @property
    def servers(self) -> Deployment | Disaggregated:
        return self._sized.servers

    @property
    def forecast(self) -> Forecast:
        return self._sized.forecast

    def to_dict(self) -> dict[str, Any]:
        names = "servers", "forecast", "gpus_high", "power"
        return super().to_dict() | jsonable({name: getattr(self, name) for name in names})  # type: ignore[no-any-return]

    def _figure(self, name: str) -> Any:
        if name in ("ttft", "tpot"):
            return getattr(self._sized.latencies, f"{name}_at")(self._percentile)
        return getattr(self.forecast, name.removesuffix("_loaded"))

    def _columns(self) -> dict[str, Any]:
        served = {name: getattr(self.forecast, name) for name in ("utilization", "limit", "hit_rate")}
        return served | {"percentile": self._percentile, "gpus_high": self.gpus_high}

    def _notes(self) -> Iterator[str]:
        yield from (self._sized.latencies if isinstance(self._sizer.load, Trace) else self.forecast).notes
        yield from self._command_notes()
        if self._search.tier and not self.decode.kv_placement:
            yield "The commands do not set up the tier: add your engine's KV offloading to them."
        if self.forecast.limit == "max_num_seqs":
            yield "The limit on running requests binds; a higher one may take fewer GPUs."

    def _tables(self) -> list[Table]:
        return [_table("", [self]), self._commands_table()]


@dataclass(frozen=True, repr=False)
class Fleet(Options[FleetOption]):
    """Options, cheapest first. `notes` says why a GPU type has none."""

    def _table(self, options: Sequence[FleetOption]) -> Table:
        return _table(f"{self._title}: estimates, cheapest first", options)


def _table(title: str, options: Sequence[FleetOption]) -> Table:
    rows, at = [], f"p{options[0]._percentile:g}"
    for o in options:
        costs, busy = (f"{o.cost_per_hour:,.2f}", o.cost_per_million_tokens), f"{o.forecast.utilization:.0%}"
        gpus, if_slow = f"{o.gpus} x {o.decode.hardware.name}", o.gpus_high or "misses"
        rows.append((gpus, if_slow, o._layout, *costs, o.ttft, o.tpot, busy, o.power))
    header = "GPUs", "if slow", "layout", "an hour", "1M out", f"{at} TTFT", f"{at} TPOT", "utilization", "power"
    return Table(title, rows, header)


def fleet(
    model: Model | Source,
    prices: Mapping[Any, float | str],
    traffic: Load,
    *,
    ttft: Measure | None = None,
    tpot: Measure | None = None,
    percentile: float = 95,
    gpus: int = MOST_GPUS,
    weight_dtype: str = "auto",
    kv_dtype: str = "auto",
    draft_tokens: int = 0,
    draft_model: Model | Source | None = None,
    acceptance_length: float | None = None,
    tier: Tier | Source | None = None,
    calibration: Calibration | Source | None = None,
    engine: str | None = None,
    exclude: Iterable[str] | str = (),
    max_model_len: int | str | None = None,
) -> Fleet:
    """The fewest GPUs of each type that keep `percentile` percent of requests within the limits, cheapest first.

    `prices` maps each GPU to its price an hour. The percentiles are the simulator's: those of `forecast` or, for
    sessions and traces, of `replay`. `gpus` is the most to rent. `tier` keeps evicted prefixes, or HiSparse's history.
    The other options are `plan`'s.

    >>> from kvmath import Traffic
    >>> load = Traffic(rate="5 /s", input_tokens=2000, output_tokens=200)
    >>> fleet("llama-3.1-8b", {"h100": 2.5, "b200": 5}, load, ttft="500 ms", tpot="20 ms")[0].cost_per_hour
    2.5
    """
    model, percentile = load_model(model), checked_percentile(percentile)
    if isinstance(traffic, Sessions) and traffic.workload:  # its contexts grow as far as they are let
        limit = model.max_context if max_model_len is None else whole("max_model_len", max_model_len)
        longest = min(traffic.workload.max_context, limit or LONGEST)
        load, rate = _means(kept_within(traffic, longest))
    else:
        longest, (load, rate) = long_request(request_lengths(traffic)), _means(traffic)
    dtypes = {"weight_dtype": weight_dtype, "kv_dtype": kv_dtype, "draft_tokens": draft_tokens}
    limits = {"gpus": gpus, "ttft": ttft, "tpot": tpot, "exclude": exclude}
    given = {"acceptance_length": acceptance_length, "tier": tier, "calibration": calibration, "engine": engine}
    options, notes = [], []
    for gpu, price in progress(_priced(prices), "Sizing each GPU type"):
        base = Deployment(model, gpu, **dtypes, draft_model=draft_model, max_model_len=max_model_len)
        search = search_of(base, load, max(longest, int(load.longest)), **limits, **given)  # type: ignore[call-overload]
        sizer = Sizer(search, traffic, rate, percentile)
        found = [] if beyond_context(search) else list(sizer.fleets())
        options += [FleetOption(_choice(sized, percentile), price, _forecast_of, sized, sizer) for sized in found]
        if not found:
            notes.append(f"No option on {gpu.name or 'a GPU'}. {_why_none(sizer)}")
    notes += () if options else search.engine.notes()  # an option has them among its own
    if draft_tokens and acceptance_length is None:
        notes.append(assumed_acceptance_note(plain(search.load.acceptance_length), assumed_chance(search.base)))
    options.sort(key=lambda option: (option.cost_per_hour, *option._sized.order))
    return Fleet(tuple(options), (*notes, *model.notes), f"{model.name} for {load_text(traffic)}")


def _means(load: Load) -> tuple[Workload, float]:
    """The mean request, and the rate. That of sessions is as if a turn took a hundredth of a second for each token."""
    if isinstance(load, Sessions):
        prompt, output = (
            load.context + histogram.mean_length(load.new_tokens),
            histogram.mean_length(load.output_tokens),
        )
        return Workload(prompt, output, load.context / prompt), load.count * load.in_parallel / (
            load.pause.magnitude + output / 100
        )
    steady = load.traffic() if isinstance(load, Trace) else load
    prompt, output = (histogram.mean_length(n) for n in (steady.input_tokens, steady.output_tokens))
    return Workload(prompt, output, steady.prefix_hit), steady.rate.magnitude


def _choice(sized: Sized, percentile: float) -> Choice:
    served, at = call_of(sized.forecast).result, (sized.latencies.ttft_at, sized.latencies.tpot_at)
    ttft, tpot = (getattr(time(percentile), "magnitude", math.nan) for time in at)
    in_flight = math.ceil(served.throughput / served.user_speed)  # Little's law
    return Choice(sized.sides, in_flight, 0, ttft, served.ttft, tpot, served.throughput)


def _forecast_of(option: Any) -> Any:
    return option.forecast


def _priced(prices: object) -> list[tuple[Hardware, float]]:
    if not isinstance(prices, Mapping) or not prices:
        raise KvmathError(f"prices: needs each GPU's price an hour, such as {{'h100': 2.5}}, not {shown(prices)}")
    return [(load_hardware(gpu), price_of(f"the price of {shown(gpu)}", price)) for gpu, price in prices.items()]


def _why_none(sizer: Sizer) -> str:
    search = sizer.search
    if not sizer.tried:
        return (
            f"{sizer.refusal}."
            if sizer.refusal
            else why_none(sizer.candidates, search._replace(gpus=min(search.gpus, 64)))
        )
    if not (steady := [sized for sized in sizer.tried.values() if sized.forecast.status == "steady"]):
        return f"The load is too much for the limit of gpus={search.gpus}."

    def over_limits(sized: Sized) -> float:
        served = call_of(sized.forecast).result
        return float(max(served.least_ttft(sizer.percentile) / search.ttft, served.tpot / search.tpot))

    nearest = min(steady, key=over_limits)
    ttft, tpot = nearest.latencies.ttft_at(sizer.percentile), nearest.latencies.tpot_at(sizer.percentile)
    return f"The nearest is {servers_layout(nearest.servers)}, with a TTFT of {ttft} and a TPOT of {tpot}."
