"""Pictures of traffic: the knee, the cliff, throughput against speed, and the hit rate."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.errors import KvmathError
from .._core.records import call_of
from .._core.units import measured
from ..serving.forecast import Forecast, forecast_of
from ..serving.open_loop import MARGINAL
from ..serving.question import Load, Servers, load_text, question_of, servers_text
from ..serving.trace import Trace
from ..serving.workloads import Sessions
from ..specs.loading import Source, load_tier
from ..specs.tier import Tier
from .canvas import COLOURS, axes, label_points, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHARES = np.append(np.linspace(0.02, 0.7, 11), np.linspace(0.75, 0.97, 6))  # of the highest rate


def _loads(forecasts: Sequence[Forecast], *, closed: bool) -> list[Any]:
    loads = [call_of(served).specs["question"].load for served in forecasts if isinstance(served, Forecast)]
    if not loads or len(loads) < len(forecasts) or any(isinstance(load, Sessions) != closed for load in loads):
        raise KvmathError(f"needs one or more results of forecast, each for {'Sessions' if closed else 'Traffic'}")
    return loads


def _names(forecasts: Sequence[Forecast]) -> list[str]:
    """With whatever else tells them apart: a dtype, a setting, or the load."""
    questions = [call_of(served).specs["question"] for served in forecasts]
    loads = [
        load_text(question.load, swept="sessions" if isinstance(question.load, Sessions) else "rate")
        for question in questions
    ]
    names = [
        _name(served) + ("" if load == loads[0] else f"; {load}") for served, load in zip(forecasts, loads, strict=True)
    ]
    if len(set(names)) == len(names):
        return names
    settings = [question.cluster.decode.view.columns() for question in questions]
    differing = [key for key in settings[0] if len({str(own.get(key)) for own in settings}) > 1]
    return [
        ", ".join([name, *(f"{key} {own.get(key)}" for key in differing)])
        for name, own in zip(names, settings, strict=True)
    ]


def _name(served: Forecast) -> str:
    servers, cluster, *_ = call_of(served).specs["question"]
    if not (tier := cluster.tier):
        return servers_text(servers)
    return f"{servers_text(servers)}, with {measured(tier.capacity_of(cluster.prefill.view), 'B')} of {tier.spec.name}"


def _under(served: Forecast, load: Load) -> Any:
    return forecast_of(call_of(served).specs["question"]._replace(load=load))


def latency(*forecasts: Forecast, percentile: float = 95, ax: Axes | None = None) -> Axes:
    """TTFT and TPOT at a percentile against the rate, up to the highest. Past the knee, a forecast is `marginal`."""
    loads = _loads(forecasts, closed=False)
    title = f"Latency against a steady rate with no bursts, estimated\n{load_text(loads[0], swept='rate')}"
    ax, points = axes(ax, title, "rate (requests a second)", f"p{percentile:g} latency (ms)", log=True), []
    for served, load, name, colour in zip(forecasts, loads, _names(forecasts), cycle(COLOURS)):
        if isinstance(load, Trace):
            load = load.traffic().replace(prefix_hit=served.hit_rate)
        highest = _under(served, load).max_rate
        curve: list[Any] = [_under(served, load.replace(rate=share * highest)) for share in (*_SHARES, MARGINAL)]
        rates, knee = _SHARES * highest.magnitude, MARGINAL * highest.magnitude
        *ttfts, at_knee = (1e3 * point.ttft_at(percentile).magnitude for point in curve)
        *tpots, _ = (1e3 * point.tpot_at(percentile).magnitude for point in curve)
        ax.plot(rates, ttfts, c=colour, label=text(f"TTFT: {name}"))
        if tpots[0]:
            ax.plot(rates, tpots, "--", c=colour, label="TPOT")
        ax.axvspan(knee, highest.magnitude, color=colour, alpha=0.1, lw=0)
        ax.scatter([knee], [at_knee], 30, colour, marker="D", zorder=3)
        points.append((knee, at_knee, f"knee {MARGINAL * highest}\nhighest {highest}, set by {served.limit}", colour))
        if (ttft := served.ttft_at(percentile)) is not None and served.utilization < _SHARES[-1]:
            ax.scatter([load.rate.magnitude], [1e3 * ttft.magnitude], 30, colour, zorder=3)
            points.append((load.rate.magnitude, 1e3 * ttft.magnitude, f"{ttft} at {load.rate}", colour))
    ax.set_xscale("linear")
    ax.set_xlim(left=0)
    ax.locator_params("y", subs=(1, 2, 5))
    ax.legend(loc="upper left", fontsize=8, frameon=False)
    label_points(ax, points)
    return ax


def sessions(*forecasts: Forecast, ax: Axes | None = None) -> Axes:
    """Each user's speed against the number of sessions. Where that has fallen by half, a label says what binds."""
    loads = _loads(forecasts, closed=True)
    title = f"Speed against sessions, estimated\n{load_text(loads[0], swept='sessions')}"
    ax, points = axes(ax, title, "load (sessions)", "a user's output over the whole latency (token/s)", log=True), []
    # As many as would fill the servers if none waited, and some more.
    full = max(max(load.count, load.count / served.utilization) for served, load in zip(forecasts, loads, strict=True))
    counts = np.unique(np.geomspace(1, min(2 * full, 10**9), 60).round()).astype(int).tolist()
    for served, load, name, colour in zip(forecasts, loads, _names(forecasts), cycle(COLOURS)):
        curve: list[Any] = [_under(served, load.replace(count=count)) for count in counts]
        speeds = [point.user_speed.magnitude for point in curve]
        ax.plot(counts, speeds, c=colour, label=text(name))
        ax.scatter([load.count], [call_of(served).result.user_speed], 30, colour, zorder=3)
        colder = [getattr(call_of(point).result.thrashing, "user_speed", np.nan) for point in curve]
        if np.isfinite(colder).any():
            ax.plot(counts, colder, "x:", c=colour, label="thrashing, which is as stable")
        for count, speed, point in zip(counts, speeds, curve, strict=True):
            if speed < speeds[0] / 2:
                ax.scatter([count], [speed], 30, colour, marker="D", zorder=3)
                points.append((count, speed, f"{count:,} sessions: {point.limit}, {point.hit_rate:.0%} hits", colour))
                break
    ax.set_yscale("linear")
    ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
    ax.legend(loc="upper right", fontsize=8, frameon=False)
    label_points(ax, points)
    return ax


def frontier(*forecasts: Forecast, ax: Axes | None = None) -> Axes:
    """Throughput a GPU against each user's speed, as sessions are added. A label says what binds at a curve's peak."""
    loads = _loads(forecasts, closed=True)
    title = f"Throughput against speed, estimated\n{load_text(loads[0], swept='sessions')}"
    speed, work = "a user's output over the whole latency (token/s)", "prompts and output (token/s a GPU)"
    ax, points = axes(ax, title, speed, work, log=True), []
    for served, load, name, colour in zip(forecasts, loads, _names(forecasts), cycle(COLOURS)):
        counts = np.unique(np.geomspace(1, 2 * load.count / min(served.utilization, 1), 40).round()).astype(int)
        curve = [_under(served, load.replace(count=count)) for count in counts.tolist()]
        gpus = call_of(served).specs["question"].servers.gpus
        speeds, totals = np.array([(p.user_speed.magnitude, p.total_throughput.magnitude / gpus) for p in curve]).T
        ax.plot(speeds, totals, ".-", c=colour, label=text(name))
        peak = int(totals.argmax())
        ax.scatter([speeds[peak]], [totals[peak]], 30, colour, marker="D", zorder=3)
        points.append((speeds[peak], totals[peak], f"{counts[peak]:,} sessions: {curve[peak].limit}", colour))
    ax.set(xscale="linear", yscale="linear")
    ax.set(xlim=(0, None), ylim=(0, 1.3 * ax.get_ylim()[1]))
    ax.legend(loc="upper right", fontsize=8, frameon=False)
    label_points(ax, points)
    return ax


def hit_rate(trace: Trace, servers: Servers, *tiers: Tier | Source, ax: Axes | None = None) -> Axes:
    """A trace's hit rate against the size of its prefix cache, with what the GPUs and each tier hold."""
    if not isinstance(trace, Trace):
        raise KvmathError("needs a trace from load_trace, and then the servers")
    length = round(trace.input_tokens.mean() + trace.output_tokens.mean())
    sizes = {}
    for tier in None, *map(load_tier, tiers):
        cluster = question_of(servers, trace, tier).cluster
        size = cluster.tier and measured(cluster.tier.capacity_of(cluster.prefill.view), "B")
        name = f"{tier.name or 'tier'}, {size}" if tier else "GPUs"
        sizes[name] = cluster.contexts_cached(length)[1] * length * cluster.prefill.view.dp
    largest = max(*sizes.values(), float(trace.input_tokens.sum()))
    tokens = np.geomspace(max(sizes["GPUs"] / 30, 1), 2 * largest, 300).round()
    rates = 100 * trace.hit_rate(tokens=tokens)
    x, y = "capacity (millions of tokens)", "prompt tokens found (%)"
    ax, points = axes(ax, f"Hit rate of an LRU prefix cache on {trace.name}", x, y, log=True), []
    ax.plot(tokens / 1e6, rates, c="0.25")
    for (name, size), colour in zip(sizes.items(), cycle(COLOURS)):
        rate = 100 * trace.hit_rate(tokens=round(size))
        ax.axvline(size / 1e6, c=colour, lw=0.8, ls=":")
        ax.scatter([size / 1e6], [rate], 30, colour, zorder=3)
        points.append((size / 1e6, rate, f"{name}: {rate:.0f}%", colour))
    ax.set_yscale("linear")
    ax.set_ylim(0, 1.1 * max(rates.max(), 1))
    label_points(ax, points)
    return ax
