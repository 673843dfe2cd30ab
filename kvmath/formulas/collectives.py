"""What one GPU sends in a collective, by the ring or direct algorithm. `size` is the whole buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._core.arguments import Measure, magnitude, whole
from .._core.calls import Call
from .._core.dimensions import Bytes, BytesPerSecond, Constant, Count, Seconds
from .._core.errors import one_of
from .._core.terms import (
    Term,
    by_degree,
    called,
    degree,
    floor_div,
    formula,
    maximum,
    minimum,
    named,
    plain,
    word_where,
)
from ..specs.hardware import Hardware
from ..specs.hardware_views import GpuView, Link
from ..specs.loading import Source
from ..specs.spec import assumptions, once_per_spec
from ..specs.view import View
from .records import Op
from .roofline import Transfer, bandwidth_of, spec_named, transfer_floor

_UNKNOWN = Constant(0, "s")


@formula
def all_reduce(size: Bytes, gpus: Count) -> Bytes:
    return 2 * size * (gpus - 1) / gpus


@formula
def all_gather(size: Bytes, gpus: Count) -> Bytes:
    return size * (gpus - 1) / gpus


# A reduce-scatter is an all-gather backwards, and in an all-to-all each GPU keeps one part of its buffer.
SENT = {"all_reduce": all_reduce, "all_gather": all_gather, "reduce_scatter": all_gather, "all_to_all": all_gather}


@formula
def _ring(hops: Count, hop_latency: Seconds, sent: Bytes, bandwidth: BytesPerSecond) -> Seconds:
    return maximum(hops * hop_latency, sent / bandwidth)


class _Ring(Transfer):
    __slots__ = ("bound",)
    bound: Any


def _hops(kind: str, gpus: Count) -> Count:
    return 2 * (gpus - 1) if kind == "all_reduce" else gpus - 1


@formula
def _across_nodes(in_node: BytesPerSecond, network: BytesPerSecond, crossing_share: Count) -> BytesPerSecond:
    return minimum(in_node, network / crossing_share)


@once_per_spec
def group_link(gpu: GpuView, gpus: Count, stride: Count = 1, all_to_all: bool = False) -> Link:
    """The rate at which a GPU sends in a group whose members are `stride` GPUs apart.

    Only some of its bytes leave the node. Parallel rings leave by each member's adapter in turn, and an all-to-all
    sends out only what is meant for other nodes.
    """

    def across_nodes() -> BytesPerSecond:
        neighbours = floor_div(gpu.gpus_per_node, stride)

        def partly() -> BytesPerSecond:
            crossing = (gpus - neighbours) / (gpus - 1) if all_to_all else 1 / maximum(neighbours, 1)
            return _across_nodes(gpu.link(1).bandwidth, gpu.network_bandwidth, crossing)

        return by_degree(neighbours, 1, lambda: gpu.network_bandwidth, partly)

    return spanning(gpu, gpus * stride, across_nodes)


def spanning(gpu: GpuView, gpus: Count, across_nodes: Callable[[], BytesPerSecond] | None = None) -> Link:
    """The link for a group that spans `gpus` neighbours: the node's own if they fit in one, else the network."""
    link = gpu.link(plain(gpus))
    if gpu.spec.network_bandwidth is None:  # a formula in a free degree then knows only one node
        return link
    beyond = across_nodes or (lambda: gpu.network_bandwidth)
    return Link(link.field, by_degree(gpus, gpu.gpus_per_node, lambda: gpu.link(1).bandwidth, beyond))


def transfer_link(prefill: View, decode: View) -> tuple[GpuView, Link]:
    """The slower end of what carries the KV: the scale-up link if both sides fit in one node, else the network."""
    ends = [(view.gpu, spanning(view.gpu, prefill.gpus + decode.gpus)) for view in (prefill, decode)]
    return min(ends, key=lambda end: plain(end[1].bandwidth))


def collective(
    kind: str, size: Measure, *, gpus: int, over: Measure | Hardware | Source, hop_latency: Measure | None = None
) -> Op:
    """An `all_reduce`, `all_gather`, `reduce_scatter` or `all_to_all` of a whole buffer of `size`, round a ring.

        floor = max(hops x hop_latency, sent / bandwidth)

    Each GPU sends (gpus - 1) / gpus of the buffer in gpus - 1 hops, and twice that in an all-reduce. `bound` is
    `latency` or `link`. Trees and in-switch reduction take fewer hops, and are left out.

    >>> collective("all_reduce", "1 GB", gpus=8, over="450 GB/s").floor
    3.89 ms
    >>> collective("all_reduce", "16 KiB", gpus=8, over="450 GB/s", hop_latency="1 us").floor
    14 us

    Source: arXiv:2506.04645, section 2.2.1.
    """
    kind, gpus, spec = one_of("kind", kind, SENT), whole("gpus", gpus), spec_named(over)
    gpu = GpuView.of(spec) if isinstance(spec, Hardware) else None
    if gpu:
        link = group_link(gpu, gpus, 1, kind == "all_to_all")
        bandwidth, notes = link.bandwidth, assumptions(gpu.spec, link.field)
    else:
        bandwidth, notes = bandwidth_of(spec), []
    numbers = {"size": magnitude("size", size, "B", zero=True), "gpus": gpus, "over": bandwidth}
    if hop_latency is not None:
        numbers["hop_latency"] = magnitude("hop_latency", hop_latency, "s", zero=True)
    elif hops := _hops(kind, gpus):
        notes.append(
            f"Latency is left out: give hop_latency. At a usual 1 us a hop, the ring takes at least {hops} us."
        )
    call = Call(_collective, {"kind": kind, "gpu": gpu}, numbers, {"size": size})
    return Op(call, f"{kind} among {gpus} GPUs", notes)


def _collective(
    *, kind: str, gpu: GpuView | None, size: Bytes, gpus: Count, over: BytesPerSecond, hop_latency: Seconds = _UNKNOWN
) -> Transfer:
    members: Count = degree("gpus", plain(gpus))
    if gpu and type(members) is Term:  # in formula("gpus"), the group may outgrow the node
        over = called("over", "B/s", group_link(gpu, members, 1, kind == "all_to_all").bandwidth)
    sent, bandwidth = named("sent", "B", SENT[kind](size, gpus)), called("bandwidth", "B/s", over)
    if hop_latency is _UNKNOWN:
        return Transfer(sent, transfer_floor(sent, bandwidth))
    ring = _Ring(sent, named("floor", "s", _ring(named("hops", "", _hops(kind, gpus)), hop_latency, sent, bandwidth)))
    ring.bound = word_where(plain(ring.floor) > plain(sent / bandwidth), "latency", "link")
    return ring
