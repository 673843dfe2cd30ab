"""The commands that size a deployment and bound its speed."""

from typing import Annotated, Any

from typer import Option

from .._core.errors import KvmathError
from .._core.tables import Table, Tabular, tables_of
from ..formulas.floors import decode, prefill
from ..formulas.hierarchy.pim import pim_attention
from ..formulas.kv_cache import kv_bytes_per_token, kv_cache, kv_shard
from ..formulas.pcp import crossover
from ..plot import sizes as plots
from ..plot.canvas import save
from ..specs.deployment import label
from ..specs.hardware import Hardware
from ..specs.placement import Pim
from . import flags
from .flags import Batch, Context, HardwareName, Json, ModelName, PlotFile, context_or_longest, with_layout, with_output
from .output import Output
from .sweeps import swept


@with_layout
@with_output
def kv(model: ModelName, context: Context = None, batch: Batch = "1", *, out: Output, layout: dict[str, Any]) -> None:
    """KV bytes for each token and for a batch, and per GPU if a layout is given."""
    any_gpu = Hardware(bandwidth="1 B/s")  # sizes do not depend on it
    deployment = flags.deployment_of(model, any_gpu, **layout | {"compute_dtype": "auto"})
    load = swept(context=context_or_longest(deployment, context), batch=batch)
    stored: dict[str, Any] = {"kv_dtype": deployment.kv_dtype, "mtp": deployment.draft_tokens > 0}
    per_token, cache = kv_bytes_per_token(deployment.model, **stored), kv_cache(deployment.model, **load, **stored)
    shard = kv_shard(deployment, **load) if deployment.gpus > 1 or deployment.kv_placement else None
    (table,), growth = tables_of(cache), per_token.to("B/token")
    if table.header:  # a sweep
        table = table._replace(notes=[f"It grows by {growth} once every window is full.", *table.notes])
    else:
        table = table._replace(rows=[("per_token", growth, "of growth, once every window is full"), *table.rows])
    parts: list[Tabular | Table] = [table, shard] if shard else [table]
    data = cache.to_dict() | {"per_token": per_token, "per_gpu": shard}
    out.show(parts, data, [shard or cache], (shard or cache).to_rows)


@with_layout
@with_output
def roofline(
    model: ModelName,
    hardware: HardwareName,
    context: Context = None,
    prompt: Annotated[str | None, Option("--prefill", "--tokens", help="Prefill this many tokens instead.")] = None,
    cached: Annotated[str | None, Option(help="Tokens that are cached before that prefill.")] = None,
    batch: Batch = "1",
    plot: PlotFile = None,
    *,
    out: Output,
    layout: dict[str, Any],
) -> None:
    """The floor of a decode step (by default, at the model's longest context) or of a prefill, op by op."""
    deployment, in_memory = flags.deployment_of(model, hardware, **layout), None
    if (cached if prompt is None else context) is not None:
        raise KvmathError("give --context for a decode step, or --prefill and --cached for a prefill")
    if prompt is not None:
        step = prefill(deployment, **swept(tokens=prompt, cached=0 if cached is None else cached, batch=batch))
    else:
        load = swept(context=context_or_longest(deployment, context), batch=batch)
        step = decode(deployment, **load)
        if isinstance(deployment.kv_placement, Pim):
            in_memory = pim_attention(deployment, **load)
    if plot:
        save(plots.roofline(step), plot)
    parts = [*tables_of(step), *(table._replace(notes=()) for table in (tables_of(in_memory) if in_memory else ()))]
    out.show(parts, {"deployment": deployment, **step.to_dict(), "pim": in_memory}, [step], step.to_rows)


@with_layout
def overtakes(
    model: ModelName,
    hardware: HardwareName,
    first: Annotated[str, Option(help="The op that overtakes.")] = "indexer",
    second: Annotated[str, Option(help="The op that it overtakes.")] = "attention",
    as_json: Json = False,
    plot: PlotFile = None,
    *,
    layout: dict[str, Any],
) -> None:
    """The prompt length from which one op does more FLOPs per GPU than another."""
    deployment = flags.deployment_of(model, hardware, **layout)
    tokens = crossover(deployment, first, second)
    if plot:
        save(plots.crossover(deployment, first=first, second=second), plot)
    answer = f"overtakes {second} at {tokens:,} tokens" if tokens else f"never overtakes {second}"
    table = Table(f"In a prefill of {label(deployment)}, {first} {answer}.")
    Output(as_json).show([table], {"deployment": deployment, "tokens": tokens})
