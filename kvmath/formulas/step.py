"""One forward pass over a batch, op by op: each op's floor is max(flops / peak, bytes / bandwidth)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.dimensions import (
    TOKEN,
    Bytes,
    BytesPerSecond,
    Constant,
    Count,
    Flops,
    FlopsPerByte,
    FlopsPerSecond,
    Seconds,
    Tokens,
    TokensPerSecond,
)
from .._core.terms import (
    add_up,
    folded,
    formula,
    if_at_most,
    largest_of,
    maximum,
    minimum,
    named,
    plain,
    splits,
    stated,
    total,
    word_where,
)
from ..specs.dtypes import MULTIPLIED_IN_FP8
from ..specs.layers.blocks import Cache, MlaRow
from ..specs.spec import assumptions, once_per_spec
from ..specs.view import View
from .attention import reading, summed
from .batch import Batch, decode_segment, prefill_segment
from .communication import Communication, Exchange, communication
from .hierarchy.lookups import after_prefetch, table_fetch, table_notes
from .hierarchy.placement import Hbm, placement_of
from .kv_cache import NO_BYTES, HeldCache, HeldState, layer_caches
from .linear import Streamed, experts_work, streamed_weights
from .roofline import Repeated, Transfer, Work, intensity, matmul_flops, throughput, transfer_floor
from .weights import layers_bytes


@formula
def _state_traffic(layers: Count, requests: Count, layer_state: Bytes) -> Bytes:
    """Read once and written once."""
    return 2 * layers * layer_state * requests


@formula
def _pipelined(all_stages: Seconds, pp: Count, one_token: Seconds) -> Seconds:
    """Chunks of a prompt keep all stages busy at once, but its last token still has to pass through each in turn."""
    return maximum(all_stages / pp, one_token)


@formula
def _fetched(weight_offload: Bytes, pp: Count, layer_weights: Bytes, weights_read: Bytes) -> Bytes:
    return minimum(weight_offload * pp / layer_weights, 1) * weights_read


class _CacheOp(NamedTuple):
    caches: list[HeldCache]
    peak: FlopsPerSecond
    dtype: str


class _Ops(NamedTuple):
    """What every pass of a deployment runs."""

    weights: dict[str, Streamed]
    cache_ops: dict[str, _CacheOp]
    states: list[HeldState]
    placement: Hbm
    bandwidth: BytesPerSecond


@once_per_spec
def _ops(view: View) -> _Ops:
    weights, held, cache_ops = streamed_weights(view), layer_caches(view), {}
    for part in "attention", "indexer":
        if caches := [item for item in held.caches if item.cache.part == part]:
            in_fp8 = part == "indexer" or any(_multiplies_in_fp8(view.kv.name, item.cache) for item in caches)
            dtype = view.gpu.fastest(["fp8" if in_fp8 else "bf16"])
            cache_ops[part] = _CacheOp(caches, view.gpu.peak(dtype), dtype)
    states = [item for item in held.states if plain(item.state.multiply_adds)]
    return _Ops(weights, cache_ops, states, placement_of(view), view.gpu.bandwidth)


def _multiplies_in_fp8(kv_dtype: str, cache: Cache) -> bool:
    return kv_dtype in MULTIPLIED_IN_FP8 and not (isinstance(cache.keeps, MlaRow) and cache.keeps.packed(kv_dtype))


class Forward:
    """`on_gpu` holds the ops that run one after another, and `transfers` those that an engine can overlap with them.

    Under PP the ops are summed over all stages. `overhead` is the memory that is neither weights nor KV: it decides
    when a placement starts to offload, and a floor takes it to be nothing.
    """

    __slots__ = ("all_stages", "batch", "floor", "gpu_time", "on_gpu", "transfers", "view")

    def __init__(self, view: View, batch: Batch, overhead: Bytes = NO_BYTES) -> None:
        ops = _ops(view)
        self.view, self.batch, self.on_gpu = view, batch, _on_gpu(view, ops, batch, overhead)
        self.transfers: dict[str, Communication | Transfer] = {}
        if sent := communication(view, batch):
            self.transfers["communication"] = sent
        if view.weight_offload is not None:
            self.transfers["weight_fetch"] = _weight_fetch(view, view.weight_offload, batch.routed)
        if view.lookup_tier:
            self.transfers["lookup_fetch"] = table_fetch(view, view.lookup_tier, batch.tokens)
        if view.placement is not None:
            self.transfers.update(ops.placement.transfers(batch, overhead))

        pipelined = not batch.decodes and splits(view.pp)
        name = "all_stages" if pipelined else "floor"
        floors = self._floors()
        self.gpu_time = self.all_stages = add_up("on_gpu" if self.transfers else name, "s", floors)
        if self.transfers:
            self.all_stages = self._overlapped(name, self._side_by_side())
        self.floor = self.all_stages
        if pipelined:
            self.floor = named("floor", "s", _pipelined(self.all_stages, view.pp, _one_token(view)))

    def _floors(self) -> dict[str, Seconds]:
        floors = {name: op.floor for name, op in self.on_gpu.items()}
        if type(self.on_gpu.get("attention")) is Repeated:  # add up the columns before the whole grids
            return dict(sorted(floors.items(), key=lambda item: np.size(plain(item[1]))))
        return floors

    def _side_by_side(self) -> dict[str, Seconds]:
        return {"on_gpu": self.gpu_time} | {name: transfer.floor for name, transfer in self.transfers.items()}

    def _overlapped(self, name: str, floors: dict[str, Seconds]) -> Seconds:
        if "lookup_fetch" in floors:
            floors["after_prefetch"] = after_prefetch(self.view, floors.pop("lookup_fetch"), floors["on_gpu"])
        return largest_of(name, "s", floors)

    @property
    def floor_low(self) -> Seconds:
        """Under any routing: as few experts are read as one token needs, and no token need leave its GPU for them."""
        if not (experts := self.on_gpu.get("experts")):
            return self.floor
        view, floors = self.view, self._floors()
        fewest = named("fewest_experts", "B", experts_work(view, TOKEN, TOKEN).bytes)
        floors["experts"] = Work(experts.flops, experts.peak, fewest, experts.bandwidth, experts.dtype).floor
        floors = self._side_by_side() | {"on_gpu": add_up("on_gpu", "s", floors)}
        if view.ep and self.exchanges:
            floors["communication"] = total([e.floor for e in self.exchanges if e.name != "expert_exchange"])
        if view.weight_offload is not None:
            floors["weight_fetch"] = _weight_fetch(view, view.weight_offload, TOKEN).floor
        low = self._overlapped("all_stages", floors)
        return named(
            "floor_low", "s", low if self.floor is self.all_stages else _pipelined(low, view.pp, _one_token(view))
        )

    @property
    def ops(self) -> dict[str, Work | Communication | Transfer]:
        return {**self.on_gpu, **self.transfers}

    @property
    def exchanges(self) -> list[Exchange]:
        links = self.transfers.get("communication")
        return links.exchanges if isinstance(links, Communication) else []

    @property
    def throughput(self) -> TokensPerSecond:
        """Of the whole deployment. A decode counts one token for each request, whatever its drafts."""
        tokens = total([s.batch * (TOKEN if s.decoding else s.new) for s in self.batch.segments])
        return throughput(tokens, self.floor)

    @property
    def serial(self) -> Seconds:
        return add_up("serial", "s", self._side_by_side())

    @property
    def flops(self) -> Flops:
        return add_up("flops", "FLOP", {name: op.flops for name, op in self.on_gpu.items()})

    @property
    def bytes(self) -> Bytes:
        return add_up("bytes", "B", {name: op.bytes for name, op in self.on_gpu.items()})

    @property
    def intensity(self) -> FlopsPerByte:
        return intensity(self.flops, self.bytes)

    @property
    def bound(self) -> Any:
        computing = total([if_at_most(op.compute_time, op.memory_time, 0, op.floor) for op in self.on_gpu.values()])
        on_gpu = word_where(plain(computing) > self.gpu_time / 2, "compute", "memory")
        return word_where(plain(self.all_stages) > self.gpu_time, "link", on_gpu)


def decode_pass(view: View, context: Tokens, batch: Count = 1) -> Forward:
    return Forward(view, Batch(decode_segment(view, context, batch)))


def prefill_pass(view: View, tokens: Tokens, cached: Tokens, batch: Count = 1) -> Forward:
    return Forward(view, Batch(prefill_segment(view, tokens, cached, batch)))


def on_grid(view: View, requests: Count, context: Tokens) -> bool:
    """Whether they lie along different axes, so that attention is best worked out for one request and multiplied."""
    if type(requests) is not np.ndarray or type(context) is not np.ndarray or view.placement is not None:
        return False
    return np.broadcast(requests, context).size == requests.size * context.size


def _on_gpu(view: View, ops: _Ops, batch: Batch, overhead: Bytes) -> dict[str, Work]:
    bandwidth = ops.bandwidth

    def linear(name: str, tokens: Tokens) -> Work:
        parameters, size, peak, dtype = ops.weights[name]
        return Work(matmul_flops(tokens, parameters), peak, size, bandwidth, dtype)

    work = {"projections": linear("projections", batch.tokens)}
    first = batch.segments[0]
    repeated = on_grid(view, first.requests, first.end) and len(batch.segments) == 1
    segments = [first._replace(requests=1, tokens=first.queries)] if repeated else batch.segments
    for name, (caches, peak, dtype) in ops.cache_ops.items():
        read = summed([reading(view, held, segment) for segment in segments for held in caches])
        work[name] = Work(read.flops, peak, read.kv_read + read.queries_and_outputs, bandwidth, dtype)
        if repeated:
            work[name] = Repeated(work[name], first.requests)
        elif name == "attention":
            work[name] = ops.placement.attention(work[name], read, batch, overhead)
    if ops.states:
        requests = total([segment.requests for segment in batch.segments])
        flops = matmul_flops(batch.tokens, total([layers * state.multiply_adds for layers, state in ops.states]))
        size = total([_state_traffic(layers, requests, state.size) for layers, state in ops.states])
        work["state"] = Work(flops, view.gpu.peak("bf16"), size, bandwidth, "bf16")
    if "mlp" in ops.weights:
        work["mlp"] = linear("mlp", batch.tokens)
    if "experts" in ops.weights:
        work["experts"] = experts_work(view, batch.tokens, batch.routed)
    work["lm_head"] = linear("lm_head", batch.logits)
    if view.drafter:
        work["drafter"] = _drafter(view, view.drafter, batch)
    return work


def draft_passes(view: View, drafter: View, batch: Batch) -> int:
    """One for each draft token. DFlash drafts them all at once."""
    return view.draft_tokens if batch.decodes and drafter.model.drafter != "dflash" else 1


def _drafter(view: View, drafter: View, batch: Batch) -> Work:
    """Its matrices in every pass, and its cache in all but the first, which reads it with the target's."""
    passes = draft_passes(view, drafter, batch)
    tokens = total(
        [s.requests * Constant(view.draft_tokens, "token") if s.decoding else s.tokens for s in batch.segments]
    )
    weights = streamed_weights(drafter)
    parameters = folded("parameters", "", total([part.parameters for op, part in weights.items() if op != "lm_head"]))
    size = stated("drafter_weights", "B", weights_read(drafter, TOKEN))
    if not plain(weights["lm_head"].parameters):  # it uses the target's head
        size = size + streamed_weights(view)["lm_head"].bytes
    if passes > 1:
        steps = [decode_segment(drafter, segment.context, segment.batch) for segment in batch.decodes]
        cache = total([reading(drafter, held, step).kv_read for step in steps for held in layer_caches(drafter).caches])
        size = passes * size + (passes - 1) * stated("drafter_kv", "B", cache)
    fastest = weights["projections"]
    return Work(matmul_flops(tokens, parameters), fastest.peak, size, view.gpu.bandwidth, fastest.dtype)


def _weight_fetch(view: View, offload: Bytes, routed: Tokens) -> Transfer:
    """Offloaded weights cross the host link when they are read, so an expert that no token goes to costs nothing."""
    layers = stated("layer_weights", "B", total([*layers_bytes(view, view.layers).values()]))
    read = stated("weights_read", "B", weights_read(view, routed) - streamed_weights(view)["lm_head"].bytes)
    size = _fetched(offload, view.pp, layers, read)
    return Transfer(size, transfer_floor(size, view.gpu.host_bandwidth))


def weights_read(view: View, routed: Tokens) -> Bytes:
    """By one GPU of every stage, in a pass that routes this many tokens."""
    parts = {op: streamed.bytes for op, streamed in streamed_weights(view).items()}
    if "experts" in parts:
        parts["experts"] = experts_work(view, routed, routed).bytes
    return add_up("weights_read", "B", parts)


@once_per_spec
def _one_token(view: View) -> Seconds:
    return named("one_token", "s", transfer_floor(weights_read(view, TOKEN), view.gpu.bandwidth))


def pass_assumptions(view: View, work: Forward) -> Iterator[str]:
    """The assumed figures that a forward pass rests on, and what it leaves out."""
    placement, gpu = placement_of(view), view.gpu.spec
    if view.mtp and not view.model.mtp_layers:
        yield "The model has no MTP layers, so drafting is not counted; give a draft_model if there is one."
    if view.deployment.lora:
        yield "The work of LoRA adapters is not counted."
    if view.weight_offload is not None:
        yield from assumptions(gpu, "host_bandwidth")
    yield from assumptions(gpu, *(exchange.link.field for exchange in work.exchanges))
    if work.batch.decodes:
        yield from placement.notes()
    if view.lookup_tier:
        yield from table_notes(view, view.lookup_tier)
    yield from view.model.notes
    yield from assumptions(gpu, "bandwidth", "peak_flops")
