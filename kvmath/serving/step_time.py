"""The time that a step probably takes: the floor's own ops, each slowed by a calibrated constant.

    op   = max(flops / peak x (1 + ridge / reuse), bytes / bandwidth / bandwidth_efficiency)
    step = ops + shuffle + layers x layer_time + requests x request_time + links + expert exchange

A `Cost` holds what the specs say of a step, and `timed` applies the constants. So a fit works out each cost once.
"""

import math
from typing import NamedTuple

from .._core.dimensions import TOKEN, Constant, Count, FlopsPerByte, Seconds, Tokens
from .._core.terms import by_degree, folded, maximum, minimum, named, plain, solved, total
from ..formulas.communication import Exchange
from ..formulas.kv_cache import layer_caches
from ..formulas.linear import expert_groups, experts_read, experts_touched, streamed_weights
from ..formulas.roofline import Work, matmul_flops, ridge
from ..formulas.step import Forward, draft_passes
from ..specs.calibration import Constants
from ..specs.dtypes import ACTIVATION
from ..specs.layers.feedforward import Experts
from ..specs.spec import once_per_spec, untraced
from ..specs.view import View

_PLAIN_LAYER = 7  # matrices: q, k, v, o, gate, up and down
_SCORE_TRAFFIC = Constant(8, "B")  # an FP32 score is written once and read once
_NARROW = 1.6  # bytes a weight, below which a 16-bit matrix product must widen its weights first
# What the CPU takes to launch a plain layer with no CUDA graph: Llama 2 7B's 12 ms over 32 layers, in vllm#1440.
_EAGER_LAYER = Constant(0.375e-3, "s")


class _Op(NamedTuple):
    compute: Seconds  # at the peak
    memory: Seconds
    ridge: FlopsPerByte
    dequantized: Count | None = None


class _Experts(NamedTuple):
    one_more_row: Seconds  # for every expert that the GPU reads, at the peak
    one_pass: Seconds  # over the routed activations, at HBM's peak
    imbalance: Count | None  # under EP, the share by which the busiest GPU reads more experts than the mean


class _Collectives(NamedTuple):
    floor: Seconds
    count_in_node: Count
    count_across_nodes: Count
    over_pcie: Count | None


class _Dispatch(NamedTuple):
    """Tokens going to their experts and back, at the link's peak."""

    sending: Seconds  # decode sends a copy for each expert, and prefill one for each node or GPU
    collectives: Count
    networked: Count  # 1 if it leaves the node, else 0


class _Eager(NamedTuple):
    """The plain layers that the CPU launches kernel by kernel."""

    dense: Count
    with_experts: Count


class Cost(NamedTuple):
    """One step on the fullest GPU, before any calibrated constant. What a step lacks is None; a trait it has is 1."""

    ops: dict[str, _Op]
    experts: _Experts | None
    layers: Count  # plain ones, or as many as have the same number of matrices
    decoding: Count | None  # requests
    draft_tokens: Count | None  # from the model's own MTP layers
    collectives: dict[str, _Collectives]
    dispatch: _Dispatch | None
    copies: dict[str, Seconds]
    cdna3: Count | None
    eager: _Eager | None


def slowed(time: Seconds, trait: Count | None, slowdown: Count) -> Seconds:
    """A fit stacks many steps, and then a trait is an array of ones and zeros."""
    if trait is None or type(trait) is int:
        return time * slowdown if trait else time
    return time * (1 + trait * (slowdown - 1))


def deviations(alike: Count) -> Count:
    """The largest of n like counts lies some sqrt(2 ln n) standard deviations above their mean, and less for a few."""
    n = plain(alike)
    return solved("deviations", "", (1 - 1 / n) * math.sqrt(2 * math.log(n)), alike)


def anchored(time: Seconds, c: Constants) -> Seconds:
    return time if plain(c.step_scale) == 1 else c.step_scale * time


def copy_time(floor: Seconds, c: Constants) -> Seconds:
    return named("copy_time", "s", floor / c.bandwidth_efficiency)


def timed(cost: Cost, c: Constants) -> dict[str, Seconds]:
    """The parts of a step, which add up."""
    parts = {
        name: slowed(_timed_op(name, op, cost.experts, c), cost.cdna3, c.cdna3_slowdown)
        for name, op in cost.ops.items()
    }
    if cost.experts and cost.experts.imbalance is not None:
        parts["busiest_experts"] = c.expert_imbalance * cost.experts.imbalance * named("experts", "s", parts["experts"])
    if cost.experts:  # tokens are sorted by expert and quantised, and their outputs weighted and summed
        parts["shuffle"] = c.expert_passes * cost.experts.one_pass / c.bandwidth_efficiency

    if dispatch := cost.dispatch:  # across nodes, engines send one half of a batch while they compute the other
        kernels = folded("kernels", "s", total(list(parts.values())))
        sending = named("sending", "s", dispatch.sending / c.link_efficiency)
        hidden = named("hidden", "s", c.overlap * dispatch.networked * minimum(sending, kernels))
        parts["expert_exchange"] = sending - hidden + dispatch.collectives * c.exchange_latency
    for name, (floor, in_node, across_nodes, over_pcie) in cost.collectives.items():
        latency = slowed(c.collective_latency, over_pcie, c.pcie_latency)
        latencies = folded("latencies", "s", in_node * latency + across_nodes * c.exchange_latency)
        parts[name] = slowed(floor, over_pcie, c.pcie_slowdown) / c.link_efficiency + latencies
    parts |= {name: copy_time(floor, c) for name, floor in cost.copies.items()}

    parts["layer_overheads"] = cost.layers * slowed(c.layer_time, cost.cdna3, c.cdna3_slowdown)
    if cost.decoding is not None:
        parts["request_overheads"] = cost.decoding * c.request_time
    if cost.draft_tokens is not None:
        parts["drafting"] = cost.draft_tokens * (named("lm_head", "s", parts["lm_head"]) + c.layer_time)
    if eager := cost.eager:  # the GPU waits whenever the CPU is the slower
        launching = named("launching", "s", eager.dense * _EAGER_LAYER + eager.with_experts * c.launch_time)
        parts["launch_waits"] = maximum(launching - folded("on_gpu", "s", total(list(parts.values()))), 0)
    parts = {name: anchored(time, c) for name, time in parts.items()}
    if plain(c.step_scale) < 1:  # however fast the anchor, no op beats its floor
        parts |= {name: maximum(parts[name], maximum(op.compute, op.memory)) for name, op in cost.ops.items()}
    return {name: named(name, "s", time) for name, time in parts.items()}


def _timed_op(name: str, op: _Op, experts: _Experts | None, c: Constants) -> Seconds:
    compute, best = op.compute, c.compute_efficiency
    if experts and name == "experts":  # an expert multiplies whole tiles, however few tokens it has
        compute, best = named("padded_compute", "s", compute + c.expert_padding * experts.one_more_row), 1
    compute = slowed(compute, op.dequantized, c.dequantize_compute)
    reuse = c.attention_reuse if name.endswith(("attention", "indexer", "state")) else c.reuse
    # The more FLOPs a GPU has for each byte of bandwidth, the fewer of them kernels reach.
    efficiency = named("efficiency", "", best / (1 + op.ridge / reuse))
    return maximum(compute / efficiency, op.memory / c.bandwidth_efficiency)


def cost_of(work: Forward) -> Cost:
    view, batch = work.view, work.batch
    layers = _plain_layers(view)
    if drafter := view.drafter:
        layers = named("with_drafter", "", layers + draft_passes(view, drafter, batch) * _plain_layers(drafter))
    narrow = _narrow_weights(view)
    return Cost(
        ops={name: _op_cost(op, name in narrow) for name, op in work.on_gpu.items()},
        experts=_experts_cost(view, batch.routed, work.on_gpu["experts"]) if expert_groups(view) else None,
        layers=layers,
        decoding=total([segment.requests for segment in batch.decodes]) if batch.decodes else None,
        draft_tokens=view.draft_tokens if batch.decodes and view.mtp else None,
        collectives=_collectives_cost(work),
        dispatch=_dispatch_cost(work),
        copies=_copies(work),
        cdna3=1 if view.gpu.architecture == "cdna3" else None,
        eager=_Eager(layers - eager_layers(view), eager_layers(view)) if view.args.enforce_eager else None,
    )


def _copies(work: Forward) -> dict[str, Seconds]:
    """Transfers to and from a tier; and an indexer's scores, which go through HBM to a kernel that picks the top k."""
    floors = {name: folded("floor", "s", op.floor) for name, op in work.transfers.items() if name != "communication"}
    if op := work.on_gpu.get("indexer"):
        keys = next(held for held in layer_caches(work.view).caches if held.cache.part == "indexer")
        scores = named("scores", "", op.flops / matmul_flops(TOKEN, keys.heads * keys.cache.key_dim))
        floors["top_k"] = folded("floor", "s", scores * _SCORE_TRAFFIC / op.bandwidth)
    return floors


def with_attention_apart(mixed: Cost, decode: Cost) -> Cost:
    """A prompt's attention is a kernel of its own, so its arithmetic hides none of the decoding requests' reads."""
    ops = dict(mixed.ops)
    for name in (name for name in ("attention", "indexer") if name in mixed.ops):
        both, ops[name] = ops[name], decode.ops[name]
        ops[f"prefill_{name}"] = _Op(both.compute - ops[name].compute, both.memory - ops[name].memory, both.ridge)
    return mixed._replace(ops=ops)


@once_per_spec
def _narrow_weights(view: View) -> set[str]:
    """The ops whose weights are stored in fewer than 16 bits."""
    widths = {name: (held.bytes, held.parameters) for name, held in streamed_weights(view).items()}
    if groups := expert_groups(view):
        widths["experts"] = groups[0].bytes, groups[0].parameters
    return {name for name, (size, parameters) in widths.items() if plain(size) < _NARROW * plain(parameters)}


def _op_cost(op: Work, narrow_weights: bool) -> _Op:
    dequantized = 1 if narrow_weights and op.dtype in ("bf16", "fp16") else None
    at = folded("ridge", "FLOP/B", ridge(op.peak, op.bandwidth))
    return _Op(
        folded("compute_time", "s", op.compute_time), folded("memory_time", "s", op.memory_time), at, dequantized
    )


def _experts_cost(view: View, routed: Tokens, op: Work) -> _Experts:
    # Only an exchange deals the tokens out. Under TP alone, with or without EP, each GPU sorts them all.
    tokens = routed / view.expert_gpus if view.ep and plain(view.expert_tp_groups) > 1 else routed
    rows, passes = [], []
    for layers, experts, parameters, _ in expert_groups(view):
        rows.append(matmul_flops(TOKEN, layers * parameters * experts_read(view, experts, routed)) / op.peak)
        passes.append(layers * tokens / TOKEN * experts.active * experts.input_width(view.hidden) * ACTIVATION)
    return _Experts(
        folded("one_more_row", "s", total(rows)),
        folded("one_pass", "s", total(passes) / op.bandwidth),
        _imbalance(view, expert_groups(view)[0].experts, routed) if view.ep and plain(view.expert_gpus) > 1 else None,
    )


def _imbalance(view: View, experts: Experts, routed: Tokens) -> Count:
    """Few tokens touch few experts, whose number on a GPU is binomial. All wait for the GPU that has the most."""
    slots, gpus = view.expert_slots(experts), view.expert_gpus
    mean, held = named("mean_read", "", experts_touched(slots, experts.active, routed) / gpus), slots / gpus
    most = minimum(mean + deviations(gpus) * (mean * maximum(1 - mean / held, 0)) ** 0.5, held)
    return named("imbalance", "", maximum(most / maximum(mean, 1) - 1, 0))


def _collectives_cost(work: Forward) -> dict[str, _Collectives]:
    costs = {}
    for name in dict.fromkeys(exchange.name for exchange in work.exchanges if exchange.name != "expert_exchange"):
        alike = [exchange for exchange in work.exchanges if exchange.name == name]
        floor, count = total([e.floor for e in alike]), total([_count(work.view, e) for e in alike])
        slow = _networked(work.view, work.view.tp) if name == "tp_all_reduce" else 0
        over_pcie = by_degree(work.view.tp, 2, lambda: 0, lambda: 1) if work.view.gpu.link_bandwidth is None else None
        costs[name] = _Collectives(folded("floor", "s", floor), count * (1 - slow), count * slow, over_pcie)
    return costs


def _count(view: View, exchange: Exchange) -> Count:
    """Where algebra leaves a degree free, its collectives must vanish at 1."""
    groups = {"expert_exchange": view.expert_tp_groups, "tp_all_reduce": view.tp, "pcp_gather": view.pcp}
    groups |= {"dcp_queries": view.dcp_within_tp, "dcp_outputs": view.dcp, "dcp_gather": view.dcp, "pp_send": view.pp}
    return by_degree(groups[exchange.name], 1, lambda: 0, lambda: exchange.collectives)


def _dispatch_cost(work: Forward) -> _Dispatch | None:
    if not (found := [exchange for exchange in work.exchanges if exchange.name == "expert_exchange"]):
        return None
    (exchange,), batch = found, work.batch
    direct = merged = folded("at_peak", "s", exchange.direct)
    if batch.prefills:
        prompts_share = total([segment.tokens for segment in batch.prefills]) / batch.tokens
        merged = folded("at_peak", "s", direct - prompts_share * (direct - exchange.floor))
    collectives = folded("collectives", "", _count(work.view, exchange))
    return _Dispatch(merged, collectives, _networked(work.view, work.view.expert_gpus))


def _networked(view: View, gpus: Count) -> Count:
    return by_degree(gpus, view.gpu.gpus_per_node, lambda: 0, lambda: 1)


@once_per_spec
def _plain_layers(view: View) -> Count:
    """The matrices that a token passes through stand in for the kernels that a step launches."""
    counts = []
    for group in view.groups:
        blocks = untraced(group).blocks(1).values()
        counts.append(group.count * sum(matrix.role != "vector" for matrices in blocks for matrix in matrices))
    return named("plain_layers", "", folded("matrices", "", total(counts)) / _PLAIN_LAYER)


@once_per_spec
def eager_layers(view: View) -> Count:
    """The share of the plain layers that has experts."""
    with_experts = sum(group.count for group in view.groups if group.experts)
    return folded("eager_layers", "", _plain_layers(view) * with_experts / total([g.count for g in view.groups]))
