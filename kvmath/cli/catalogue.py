"""The commands that show and write specs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .._core.errors import KvmathError, one_of
from .._core.tables import Table, Tabular
from .._core.unit_names import plain_digits
from ..formulas.hierarchy.lookups import lookup_floor
from ..formulas.hierarchy.on_chip import check_benchmark, residency
from ..formulas.hierarchy.sm import attention_tile
from ..formulas.hierarchy.tiers import restore
from ..formulas.kv_cache import kv_bytes_per_token
from ..formulas.roofline import ridge_point
from ..formulas.weights import weight_bytes
from ..plot import sizes as plots
from ..plot.canvas import save
from ..specs import catalogue, storage
from ..specs.deployment import label
from ..specs.hardware import Hardware
from ..specs.huggingface.families import FAMILIES
from ..specs.loading import load_hardware, load_model, load_pim_stack, load_tier
from ..specs.spec import assumptions
from ..specs.tier import Tier
from . import flags
from .flags import HardwareName, Json, ModelName, PlotFile, with_layout
from .output import Output


def _model_row(name: str) -> dict[str, Any]:
    model = load_model(catalogue.entries("model")[name])
    return {
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "weights": weight_bytes(model),
        "kv_per_token": kv_bytes_per_token(model),
        "max_context": model.max_context,
    }


def _hardware_row(name: str) -> dict[str, Any]:
    gpu = load_hardware(name)
    peak = (gpu.peak_flops or {}).get("bf16")
    return {
        "memory": gpu.memory,
        "bandwidth": gpu.bandwidth,
        "bf16": peak,
        "ridge": ridge_point(gpu),
        "link": gpu.link_bandwidth,
        "power": gpu.power,
    }


def _tier_row(name: str) -> dict[str, Any]:
    tier = load_tier(name)
    fields = "level", "access", "capacity", "capacity_per_host", "bandwidth_per_gpu", "latency"
    return {field: getattr(tier, field) for field in fields} | {"assumed": _assumed(tier)}


def _stack_row(name: str) -> dict[str, Any]:
    stack = load_pim_stack(name)
    fields = "stacks", "capacity_layers", "pim_layers", "internal_bandwidth"
    return {field: getattr(stack, field) for field in fields} | {"assumed": _assumed(stack)}


def _assumed(spec: Any) -> str:
    return "all figures" if {"capacity", "bandwidth_per_gpu"} <= spec.assumed.keys() else ", ".join(spec.assumed)


def _cell(name: str, value: Any) -> Any:
    return f"{plain_digits(value / 1e9)}B" if name.endswith("parameters") else value


def list_specs(
    kind: Annotated[str | None, Argument(help="models, hardware, tiers, pim or families. Default: all.")] = None,
    as_json: Json = False,
) -> None:
    """The catalogue, and the Hugging Face model types that can be read."""
    sections = {
        "models": ("model", _model_row),
        "hardware": ("hardware", _hardware_row),
        "tiers": ("tier", _tier_row),
        "pim": ("PIM stack", _stack_row),
    }
    wanted = [one_of("kind", kind, [*sections, "families"])] if kind else [*sections, "families"]
    tables, data = [], dict[str, Any]()
    for section in wanted:
        if section == "families":
            names = data[section] = sorted(FAMILIES)
            tables.append(Table(section, [(", ".join(names),)]))
        else:
            folder, row = sections[section]
            rows = data[section] = [{"name": name} | row(name) for name in catalogue.entries(folder)]
            header = [name.removesuffix("_parameters") for name in rows[0]]
            tables.append(Table(section, [[_cell(*item) for item in row.items()] for row in rows], header))
    Output(as_json).show(tables, data)


def import_model(
    source: ModelName,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write. Default: print it.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a checkpoint's config as a model YAML, which loads back equal."""
    model = load_model(source)
    if output is None:
        print(storage.to_yaml(model), end="")
    elif output.suffix.lower() not in (".yaml", ".yml"):
        raise KvmathError(f"{output}: a model spec's name ends in .yaml")
    elif output.exists() and not force:
        raise KvmathError(f"{output} exists; add --force to replace it")
    else:
        storage.save(model, output, force=True)


def _on_chip(gpu: Hardware, size: str | None) -> list[dict[str, Any]]:
    levels = {
        "registers": (gpu.registers, gpu.registers_per_sm, None),
        "shared_memory": (gpu.shared_memory, gpu.shared_memory_per_sm, None),
        "l2": (gpu.l2, None, None),
        "l3": (gpu.l3, None, None),
        "hbm": (gpu.memory, None, gpu.bandwidth),
    }
    shares = residency(size, gpu) if size else {}
    return [
        {"level": name, "capacity": whole, "per_sm": each, "bandwidth": rate}
        | ({"share_that_fits": shares.get(name)} if size else {})
        for name, (whole, each, rate) in levels.items()
        if whole is not None
    ]


@with_layout
def hierarchy(
    hardware: HardwareName,
    tier: Annotated[list[str] | None, Option(help="A tier to show; repeat it for more. Default: all.")] = None,
    size: Annotated[str | None, Option(help="Show how much of this size fits at each level.")] = None,
    measured: Annotated[str | None, Option(help="A bandwidth measured on --size: was it HBM's?")] = None,
    rows: Annotated[str, Option(help="Scattered rows to look up in each tier.")] = "2048",
    row_size: Annotated[str, Option(help="The size of one of them.")] = "656 B",
    model: Annotated[str | None, Option(help="Compare fetching this model's prefix with recomputing it.")] = None,
    tokens: Annotated[str, Option(help="The length of that prefix.")] = "32K",
    as_json: Json = False,
    plot: PlotFile = None,
    *,
    layout: dict[str, Any],
) -> None:
    """A GPU from its registers to flash: what fits where, and the floors for reading it back."""
    if measured and not size:
        raise KvmathError("--measured needs --size, the benchmark's working set")
    gpu = load_hardware(hardware)
    pools = sorted(
        map(load_tier, tier or catalogue.entries("tier")), key=lambda pool: -pool.bandwidth_per_gpu.magnitude
    )
    deployment = flags.deployment_of(model, gpu, **layout) if model else None

    def tier_row(pool: Tier) -> dict[str, Any]:
        row: dict[str, Any] = {
            "name": pool.name,
            "level": pool.level,
            "capacity": pool.capacity or pool.capacity_per_host,
            "bandwidth_per_gpu": pool.bandwidth_per_gpu,
        }
        row["lookup_floor"] = lookup_floor(pool, rows=rows, row_size=row_size).floor
        if deployment:
            prefix = restore(deployment, pool, tokens=tokens)
            row |= {"fetch_floor": prefix.fetch, "prefixes_held": prefix.prefixes_held}
        return row | {"assumed": _assumed(pool)}

    data: dict[str, Any] = {"on_gpu": _on_chip(gpu, size), "tiers": [tier_row(pool) for pool in pools]}
    notes = [f"lookup_floor is for {rows} scattered rows of {row_size}."]
    if deployment:
        prefix = restore(deployment, pools[0], tokens=tokens)
        data |= {"recompute": prefix.recompute, "break_even": prefix.break_even}
        notes.append(
            f"fetch_floor is for a prefix of {tokens} tokens of {label(deployment)}. The floor to recompute it is "
            f"{prefix.recompute}, so fetching wins above {prefix.break_even} per GPU."
        )
    titles = {"on_gpu": (f"On {gpu.name}", assumptions(gpu, "memory")), "tiers": ("Beyond the GPU", notes)}
    parts: list[Tabular | Table] = [
        Table(title, [list(row.values()) for row in data[key]], list(data[key][0]), remarks)
        for key, (title, remarks) in titles.items()
        if data[key]
    ]
    data["attention_tile"] = attention_tile(gpu) if gpu.shared_memory_per_sm and gpu.registers_per_sm else None
    data["benchmark"] = check_benchmark(gpu, working_set=size, bandwidth=measured) if size and measured else None
    if plot:
        save(plots.hierarchy(gpu, pools), plot)
    Output(as_json).show([*parts, *filter(None, (data["attention_tile"], data["benchmark"]))], data)
