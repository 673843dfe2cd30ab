"""The command that forecasts or replays traffic."""

import functools
from typing import Annotated, Any

from typer import Option

from .._core.errors import KvmathError
from .._core.tables import Table
from ..plot import traffic as traffic_plots
from ..plot.canvas import save
from ..serving import forecast as forecasting
from ..serving.question import Load, load_text, servers_text
from ..serving.replay import replay
from ..serving.trace import Trace, reused
from ..serving.workloads import Sessions
from ..specs.loading import load_tier
from . import flags
from .flags import HardwareName, ModelName, with_layout, with_output
from .loads import with_loads
from .output import Output
from .servers import Prefill, servers_of

_Text = str | None


@with_layout
@flags.with_settings
@with_output
@with_loads
def forecast(
    model: ModelName,
    hardware: HardwareName,
    prefill: Prefill = None,
    tier: Annotated[_Text, Option(help="Keep the prefixes that the GPUs evict in this tier.")] = None,
    tier_size: Annotated[_Text, Option(help="That tier's capacity, for the whole deployment.")] = None,
    engine: flags.EngineName = None,
    acceptance_length: flags.Acceptance = None,
    calibration: flags.CalibrationFile = None,
    play: Annotated[bool, Option("--replay", help="Play the requests through a scheduler: for bursts.")] = False,
    requests: Annotated[_Text, Option(help="How many to replay.")] = None,
    duration: Annotated[_Text, Option(help="Of a replay of sessions. Default: 1h.")] = None,
    router: Annotated[_Text, Option(help="Of a replay: sticky, prefix-aware, least-loaded or round-robin.")] = None,
    seed: Annotated[int | None, Option(help="Of a replay's draws.")] = None,
    plot: flags.PlotFile = None,
    *,
    loads: list[Load],
    out: Output,
    layout: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """The highest rate, and TTFT and TPOT with their queues, under traffic, sessions or a trace."""
    if not play and (requests or seed is not None):
        raise KvmathError("--requests and --seed need --replay")
    if not play and (duration or router):
        raise KvmathError("--duration and --router need --replay")
    if tier_size and not tier:
        raise KvmathError("--tier-size needs --tier")
    servers = servers_of(flags.deployment_of(model, hardware, **settings, **layout), prefill)
    options: dict[str, Any] = {
        "tier": load_tier(tier).replace(capacity=tier_size) if tier and tier_size else tier,
        "engine": engine,
        "acceptance_length": acceptance_length,
        "calibration": calibration,
    }
    played = functools.partial(replay, requests=requests, duration=duration, router=router, seed=seed or 0)
    run: Any = played if play else forecasting.forecast
    results = [run(servers, load, **options) for load in loads]
    if plot:
        save(_picture(servers, loads[0], options), plot)
    points = [result.to_dict() for result in results]
    data = {"servers": servers, **(points[0] if len(points) == 1 else {"points": points})}
    parts = results if len(results) == 1 else [_sweep(servers, results, loads)]
    out.show(parts, data, results[:1], lambda: [row for result in results for row in result.to_rows()])


def _picture(servers: Any, load: Load, options: dict[str, Any]) -> Any:
    tiers = [options["tier"]] if options["tier"] else []
    if isinstance(load, Trace) and reused(load).any():
        return traffic_plots.hit_rate(load, servers, *tiers or ["host-pcie5"])
    served = forecasting.forecast(servers, load, **options)
    if not isinstance(load, Sessions):
        return traffic_plots.latency(served)
    without = [forecasting.forecast(servers, load, **options | {"tier": None}) for _ in tiers]
    return (traffic_plots.frontier if load.workload else traffic_plots.sessions)(*without, served)


def _sweep(servers: Any, results: list[Any], loads: list[Any]) -> Table:
    swept = "sessions" if isinstance(loads[0], Sessions) else "rate"
    names = ["status", "limit", "hit_rate", "throughput", "user_speed", "ttft", "tpot"]
    names, rows, notes = [name for name in names if hasattr(results[0], name)], [], dict[str, list[str]]()
    for result, load in zip(results, loads, strict=True):
        point = load.count if swept == "sessions" else load.rate
        rows.append((point, *(getattr(result, name) for name in names), result.ttft_at(95), result.tpot_at(95)))
        for note in result.notes:
            notes.setdefault(note, []).append(str(point))
    remarks = [note if len(where) == len(rows) else f"At {', '.join(where)}: {note}" for note, where in notes.items()]
    title = f"Estimates for {servers_text(servers)}: {load_text(loads[0], swept=swept)}"
    return Table(title, rows, (swept, *names, "p95 ttft", "p95 tpot"), remarks)
