"""Pictures of sizes and floors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.arguments import whole
from .._core.errors import KvmathError
from .._core.records import call_of, inputs_text
from .._core.terms import plain
from ..engines.capacity import capacity
from ..formulas import pcp
from ..formulas.floors import Step, prefill
from ..specs import catalogue
from ..specs.deployment import Deployment, checked, layout_text
from ..specs.hardware import Hardware
from ..specs.hardware_views import GpuView
from ..specs.loading import Source, load_hardware, load_tier
from ..specs.spec import required
from ..specs.tier import Tier
from .canvas import COLOURS, MARKERS, axes, label_points, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _in(quantity: Any, unit: str) -> Any:
    return quantity.to(unit).magnitude


def _columns(spots: Sequence[tuple[float, float]]) -> tuple[list[float], list[float]]:
    return [x for x, _ in spots], [y for _, y in spots]


def _some(deployments: Sequence[Deployment]) -> list[Deployment]:
    if not deployments:
        raise KvmathError("needs at least one Deployment")
    return [checked(deployment) for deployment in deployments]


def _names(deployments: Sequence[Deployment]) -> tuple[str, list[str]]:
    """A title for what the deployments share, and a name for each that says how it differs."""
    subjects = [f"{d.model.name} on {d.hardware.name}" for d in deployments]
    shared = len(set(subjects)) == 1
    differing = [name for name in ("weight_dtype", "kv_dtype") if len({getattr(d, name) for d in deployments}) > 1]
    names = [
        ", ".join([*[subject] * (not shared), layout_text(d), *(f"{name} {getattr(d, name)}" for name in differing)])
        for subject, d in zip(subjects, deployments, strict=True)
    ]
    return f" of {subjects[0]}" if shared else "", names


def roofline(*steps: Step, ax: Axes | None = None) -> Axes:
    """The ops of decode or prefill steps under their GPU's roofs. A marker's area shows its share of the step."""
    if not steps or not all(isinstance(step, Step) and not call_of(step).shape for step in steps):
        raise KvmathError("needs one or more results of decode or prefill, each for a single point")
    views = [call_of(step).specs["view"] for step in steps]
    gpu, (subject, names) = views[0].gpu.spec, _names([view.deployment for view in views])
    if any(view.gpu.spec != gpu for view in views):
        raise KvmathError("the steps must be on one kind of GPU, with the same stacks, since they share its roofs")
    loads = [
        f"{'decode' if c.result.batch.decodes else 'prefill'}: {inputs_text(c.numbers)}" for c in map(call_of, steps)
    ]
    if len(set(loads)) > 1:
        names = [f"{name}, {load}" for name, load in zip(names, loads, strict=True)]
    title = f"Roofline{subject}" + f"\n{loads[0]}" * (len(set(loads)) == 1)
    ax = axes(ax, title, "arithmetic intensity (FLOP/B)", "rate at the floor (TFLOP/s per GPU)", log=True)

    points, dtypes = list[Any](), set[str]()
    for step, name, colour, marker in zip(steps, names, cycle(COLOURS), cycle(MARKERS)):
        ops = {key: op for key, op in step.ops.items() if op.flops.magnitude}
        x = [_in(op.intensity, "FLOP/B") for op in ops.values()]
        y = [_in(op.flops / op.floor, "TFLOP/s") for op in ops.values()]
        areas = [20 + 300 * op.floor.magnitude / step.serial.magnitude for op in ops.values()]
        ax.scatter(x, y, areas, colour, marker=marker, alpha=0.75, zorder=3, label=text(f"{name}: floor {step.floor}"))
        points += [(*at, f"{key} {op.floor}", colour) for *at, (key, op) in zip(x, y, ops.items(), strict=True)]
        dtypes |= {str(op.dtype) for op in ops.values()}

    bandwidth, peaks = (
        _in(gpu.bandwidth, "TB/s"),
        {dtype: plain(GpuView.of(gpu).peak(dtype)) / 1e12 for dtype in sorted(dtypes)},
    )
    left, right = min(p[0] for p in points) / 4, 8 * max(max(peaks.values()) / bandwidth, *(p[0] for p in points))
    for (dtype, peak), style in zip(peaks.items(), cycle(("-", "--", ":"))):
        start, name = min(left, peak / bandwidth), f"{dtype} roof: {peak:,.0f} TFLOP/s, {gpu.bandwidth}"
        ax.plot([start, peak / bandwidth, right], [start * bandwidth, peak, peak], style, c="0.35", lw=1, label=name)
    ax.set(xlim=(left, right), ylim=(min(p[1] for p in points) / 4, max(peaks.values()) * 4))
    ax.legend(loc="lower right", fontsize=8, frameon=False, markerscale=0.6)
    label_points(ax, points)
    return ax


def memory(*deployments: Deployment, context: int | str | None = None, ax: Axes | None = None) -> Axes:
    """What one request of `context` tokens needs on the fullest GPU of each layout, against what there is."""
    (subject, names), tokens = _names(_some(deployments)), deployments[0].model.max_context
    tokens = whole("context", tokens if context is None else context)
    rooms = [capacity(deployment, context=tokens) for deployment in deployments]
    if any(room.weights is None or room.overhead is None for room in rooms):
        raise KvmathError("this plot needs a model's full shapes and its GPU's memory")
    title = f"Memory{subject}, with one request of {tokens:,} tokens"
    ax = axes(ax, title, "memory per GPU (GiB)", "", height=1.8 + 0.55 * len(rooms))
    rows, end = np.arange(len(rooms)), np.zeros(len(rooms))
    parts = {"weights": "weights", "overhead": "overhead (estimate)", "per_request": "KV of one request"}
    for (field, name), colour in zip(parts.items(), (COLOURS[0], "0.7", COLOURS[4]), strict=True):
        sizes = [_in(getattr(room, field), "GiB") for room in rooms]
        ax.barh(rows, sizes, 0.6, end, color=colour, label=name)
        end += sizes
    usable = np.array([call_of(room).result.unpaged.usable / 2**30 for room in rooms])
    ax.vlines(usable, rows - 0.42, rows + 0.42, "black", label="usable memory")
    right = max(*end, *usable)
    for row, room in enumerate(rooms):
        verdict = f"holds {room.max_concurrency:,}" if room.fits else "does not fit"
        ax.text(right * 1.02, row, f"KV {room.per_request}: {verdict}", va="center", fontsize=9)
    ax.set_yticks(rows, map(text, names))
    ax.set(xlim=(0, right * 1.45), ylim=(len(rooms) - 0.4, -1.3))
    ax.grid(False, axis="y")
    ax.legend(loc="upper left", ncols=4, fontsize=8, frameon=False)
    return ax


def crossover(
    *deployments: Deployment, first: str = "indexer", second: str = "attention", ax: Axes | None = None
) -> Axes:
    """Two ops' FLOPs for each token of a prompt, against its length, with the point where `first` overtakes."""
    subject, names = _names(_some(deployments))
    found = [pcp.crossover(deployment, first, second) for deployment in deployments]
    longest = max(2**20, *(4 * (tokens or 0) for tokens in found))
    lengths = np.unique(np.geomspace(2**10, longest, 200).round())
    x, y = "prompt length (tokens)", "arithmetic per GPU (GFLOP/token)"
    ax = axes(ax, f"Prefill{subject}: {first} against {second}", x, y, log=True)
    points = []
    for deployment, name, tokens, colour in zip(deployments, names, found, cycle(COLOURS)):
        ops = prefill(deployment, tokens=lengths).ops
        for op, style in (first, "-"), (second, "--"):
            ax.plot(lengths, _in(ops[op].flops, "GFLOP") / lengths, style, color=colour, label=text(f"{op}, {name}"))
        if tokens and tokens >= lengths[0]:
            height = _in(prefill(deployment, tokens=tokens).ops[first].flops, "GFLOP") / tokens
            ax.scatter([tokens], [height], color=colour, zorder=3)
            points.append((tokens, height, f"{tokens:,} tokens", colour))
    ax.legend(loc="lower right", fontsize=8, frameon=False)
    label_points(ax, points)
    return ax


def hierarchy(
    hardware: Hardware | Source, tiers: Sequence[Tier | Source] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Capacity against bandwidth, from a GPU's registers to its `tiers` (by default, the catalogue's)."""
    gpu, pools = load_hardware(hardware), [load_tier(tier) for tier in catalogue.entries("tier") if tiers is None]
    pools += [load_tier(tier) for tier in tiers or ()]
    ax = axes(ax, f"The memory hierarchy of {gpu.name}", "capacity (GB)", "bandwidth per GPU (GB/s)", log=True)
    levels = [("G1: HBM", required(gpu, "memory"), gpu.bandwidth.magnitude, False)]
    for tier in pools:
        name = f"{tier.level}: {tier.name}" if tier.level else tier.name
        levels.append(
            (
                name,
                _in(tier.capacity or tier.capacity_per_host, "B"),
                tier.bandwidth_per_gpu.magnitude,
                "bandwidth_per_gpu" in tier.assumed,
            )
        )
    for assumed, legend in (False, "published"), (True, "assumed"):
        if spots := [(size / 1e9, rate / 1e9) for _, size, rate, guess in levels if guess == assumed]:
            fill = "white" if assumed else COLOURS[0]
            ax.scatter(*_columns(spots), s=60, c=fill, edgecolors=COLOURS[0], zorder=3, label=legend)
    on_chip = {"shared memory": gpu.shared_memory, "registers": gpu.registers, "L2": gpu.l2, "L3": gpu.l3}
    if sizes := {name: size for name, size in on_chip.items() if size is not None}:
        extent = [_in(size, "GB") for size in sizes.values()]
        ax.axvspan(
            min(extent) / 1.05, max(extent) * 1.05, color=COLOURS[2], alpha=0.25, label="on chip: no datasheet rate"
        )
        listed = "\n".join(f"{name} {size}" for name, size in sizes.items())
        ax.text(max(extent) * 1.3, 0.95, listed, transform=ax.get_xaxis_transform(), va="top", fontsize=8)
    ax.margins(0.12)
    ax.legend(loc="lower center", fontsize=8, frameon=False)
    label_points(ax, [(size / 1e9, rate / 1e9, name, "black") for name, size, rate, _ in levels])
    return ax
