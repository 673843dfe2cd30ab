"""The linear ops of a step: every token passes through the same matrices, which are read once."""

from typing import NamedTuple

from .._core.dimensions import TOKEN, Bytes, Count, Flops, FlopsPerSecond, Tokens
from .._core.terms import folded, formula, maximum, named, plain, splits, stated, total
from ..specs.layers.feedforward import Experts
from ..specs.spec import once_per_spec, untraced
from ..specs.view import View
from .roofline import MULTIPLY_ADD, Work, matmul_flops
from .weights import Block, end_blocks, layer_blocks

_OP_OF_BLOCK = {"mlp": "mlp", "routing": "experts", "experts": "experts"}  # the rest are projections


class Streamed(NamedTuple):
    """Weights that every token passes through, summed over layers."""

    parameters: Count
    bytes: Bytes
    peak: FlopsPerSecond
    dtype: str


class _Part(NamedTuple):
    layers: Count
    block: Block
    routed: bool = False  # one expert, which only some tokens pass through


class ExpertGroup(NamedTuple):
    """Routed experts of one shape."""

    layers: Count
    experts: Experts
    parameters: Count  # of one expert
    bytes: Bytes


@formula
def experts_touched(experts: Count, active: Count, tokens: Tokens) -> Count:
    """The number expected under uniform routing."""
    return experts * (1 - (1 - active / experts) ** (tokens / TOKEN))


@formula
def _whole_experts_read(touched: Count, gpus: Count) -> Count:
    return maximum(touched / gpus, 1)


@formula
def _routed_bytes(layers: Count, experts_read: Count, one_expert: Bytes) -> Bytes:
    return layers * one_expert * experts_read


@formula
def _routed_flops(layers: Count, tokens: Tokens, active: Count, parameters: Count, gpus: Count) -> Flops:
    return MULTIPLY_ADD * layers * active * parameters / gpus * tokens


def experts_read(view: View, experts: Experts, tokens: Tokens) -> Count:
    """By one GPU. With EP some GPU reads at least one whole expert; without, each reads a slice of all."""
    touched = experts_touched(view.expert_slots(experts), experts.active, tokens)
    if not splits(view.expert_gpus):
        return touched
    return _whole_experts_read(touched, view.expert_gpus) if view.ep else touched / view.expert_gpus


def experts_work(view: View, tokens: Tokens, routed: Tokens) -> Work:
    """The routers on this GPU's `tokens`, and its share of the experts on all the `routed` ones."""
    routers = streamed_weights(view)["experts"]
    flops, sizes = [named("router_flops", "FLOP", matmul_flops(tokens, routers.parameters))], [routers.bytes]
    for layers, experts, parameters, one_expert in expert_groups(view):
        flops.append(_routed_flops(layers, routed, experts.active, parameters, view.expert_gpus))
        sizes.append(_routed_bytes(layers, experts_read(view, experts, routed), one_expert))
    return Work(total(flops), routers.peak, total(sizes), view.gpu.bandwidth, routers.dtype)


@once_per_spec
def expert_groups(view: View) -> list[ExpertGroup]:
    alike: dict[object, list[ExpertGroup]] = {}
    for group, blocks in zip(view.groups, layer_blocks(view.model, view.weight_dtype, view.tp), strict=False):
        if group.experts:
            one = blocks["experts"]
            routed_group = ExpertGroup(
                group.count,
                group.experts,
                folded("parameters", "", one.parameters),
                stated("one_expert", "B", one.bytes),
            )
            alike.setdefault((untraced(group.experts), plain(one.bytes)), []).append(routed_group)
    return [same[0]._replace(layers=folded("layers", "", total([n.layers for n in same]))) for same in alike.values()]


@once_per_spec
def streamed_weights(view: View) -> dict[str, Streamed]:
    """Those of each op. Under `experts` are the routers, at the peak that the experts multiply at."""
    by_op: dict[str, list[_Part]] = {"projections": [], "mlp": [], "experts": []}
    for group, blocks in zip(view.groups, layer_blocks(view.model, view.weight_dtype, view.tp), strict=False):
        for name, block in blocks.items():
            by_op[_OP_OF_BLOCK.get(name, "projections")].append(_Part(group.count, block, name == "experts"))
    ends = end_blocks(view.model, view.tp)
    by_op["lm_head"] = [_Part(1, ends["final_norm"]), _Part(1, ends["lm_head"])]
    return {op: _streamed(view, op, parts) for op, parts in by_op.items() if parts}


def _streamed(view: View, op: str, parts: list[_Part]) -> Streamed:
    dtype = view.gpu.fastest(compute for part in parts for compute in part.block.computes)
    if view.compute_dtype != "auto" and op != "lm_head":
        dtype = view.compute_dtype
    always = [part for part in parts if not part.routed]
    parameters = total([layers * block.parameters for layers, block, _ in always if plain(block.parameters)] or [0])
    size = total([layers * block.bytes for layers, block, _ in always])
    name = "router_weights" if op == "experts" else f"{op}_weights"
    return Streamed(folded("parameters", "", parameters), stated(name, "B", size), view.gpu.peak(dtype), dtype)
