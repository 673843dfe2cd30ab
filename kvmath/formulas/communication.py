"""What one GPU sends to others in a step. Ranks are placed TP first, then PCP, then DP, then PP."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._core.dimensions import TOKEN, Bytes, BytesPerSecond, BytesPerToken, Count, Seconds, Tokens
from .._core.terms import by_degree, ceil_div, floor_div, folded, formula, maximum, minimum, named, plain, splits, total
from ..specs.dtypes import ACTIVATION, width_of
from ..specs.hardware_views import Link
from ..specs.spec import once_per_spec
from ..specs.view import View
from .batch import Batch, Segment
from .collectives import all_gather, all_reduce, group_link, spanning
from .kv_cache import HeldCache, LayerCaches, layer_caches, sizes
from .linear import expert_groups, streamed_weights
from .roofline import Transfer, transfer_floor

_LOG_SUM_EXP = width_of("fp32")


class Exchange(NamedTuple):
    name: str
    sent: Bytes
    link: Link
    collectives: Count  # how many separate ones carry it, each with a latency of its own
    floor: Seconds
    direct: Seconds  # at the link's peak too, but with a copy of a token sent straight to each of its experts


def _exchange(name: str, sent: Bytes, link: Link, collectives: Count) -> Exchange:
    floor = named(name, "s", transfer_floor(sent, link.bandwidth))
    return Exchange(name, sent, link, collectives, floor, floor)


class Communication:
    """The exchanges of a step, one after another."""

    __slots__ = ("exchanges", "floor")
    flops, intensity, bound, dtype = Transfer.flops, Transfer.intensity, Transfer.bound, Transfer.dtype

    def __init__(self, exchanges: list[Exchange]) -> None:
        self.exchanges = exchanges
        self.floor = named("floor", "s", total([e.floor for e in exchanges])) if exchanges[1:] else exchanges[0].floor

    @property
    def bytes(self) -> Bytes:
        return total([named(f"{exchange.name}_bytes", "B", exchange.sent) for exchange in self.exchanges])


@formula
def _activations(blocks: Count, tokens: Tokens, hidden: Count) -> Bytes:
    return blocks * hidden * ACTIVATION * tokens / TOKEN


@formula
def _dispatch_and_combine(layers: Count, tokens: Tokens, copies: Count, hidden: Count, width_out: Bytes) -> Bytes:
    """Each copy of a token goes out in the experts' input dtype, and comes back in 16 bits."""
    return layers * copies * hidden * (width_out + ACTIVATION) * tokens / TOKEN


@formula
def _new_kv(layers: Count, tokens: Tokens, row: BytesPerToken) -> Bytes:
    return layers * row * tokens


@formula
def _queries(layers: Count, tokens: Tokens, heads: Count, key_dim: Count) -> Bytes:
    return layers * heads * key_dim * ACTIVATION * tokens / TOKEN


@formula
def _partial_outputs(layers: Count, tokens: Tokens, heads: Count, value_dim: Count) -> Bytes:
    return layers * heads * (value_dim * ACTIVATION + _LOG_SUM_EXP) * tokens / TOKEN


@formula
def _destinations(places: Count, active: Count) -> Count:
    """How many other GPUs, or other nodes, hold at least one of a token's experts, under uniform routing."""
    return (places - 1) * (1 - (1 - 1 / places) ** active)


@formula
def _slower_link(to_gpus: Bytes, in_node: BytesPerSecond, to_nodes: Bytes, network: BytesPerSecond) -> Seconds:
    return maximum(to_gpus / in_node, to_nodes / network)


def communication(view: View, batch: Batch) -> Communication | None:
    exchanges = [*_exchanges(view, batch)] if splits(view.server_gpus) else []
    return Communication(exchanges) if exchanges else None


def _exchanges(view: View, batch: Batch) -> Iterator[Exchange]:
    if splits(view.tp):
        blocks, link = _tp_group(view)
        sent = all_reduce(_activations(blocks, batch.tokens, view.hidden), view.tp)
        yield _exchange("tp_all_reduce", sent, link, blocks)
    if splits(view.expert_tp_groups) and expert_groups(view):
        yield _expert_exchange(view, batch)
    if splits(view.pcp):
        for segment in batch.prefills:
            yield from _pcp_gather(view, segment)
    if splits(view.dcp):
        for segment in batch.segments:
            yield from _dcp_exchanges(view, segment)
    if splits(view.pp):
        sent = _activations(view.pp - 1, batch.tokens, view.hidden) / view.tp
        yield _exchange("pp_send", sent, spanning(view.gpu, view.server_gpus), view.pp - 1)


@once_per_spec
def _tp_group(view: View) -> tuple[Count, Link]:
    """The blocks that end in an all-reduce, and its link. Experts beyond the TP group have an exchange instead."""

    def blocks(experts_too: bool) -> Count:
        return total([(bool(g.mixer) + bool(g.mlp or (g.experts and experts_too))) * g.count for g in view.groups])

    count = by_degree(view.expert_tp_groups, 1, lambda: blocks(True), lambda: blocks(False))
    return folded("blocks", "", count), group_link(view.gpu, view.tp)


def _expert_exchange(view: View, batch: Batch) -> Exchange:
    gpu, gpus, groups = view.gpu, view.expert_gpus, expert_groups(view)
    link, collectives = group_link(gpu, gpus, 1, view.ep), 2 * total([group.layers for group in groups])
    width = width_of("fp8") if streamed_weights(view)["experts"].dtype in ("fp8", "int8", "fp4") else ACTIVATION

    def moved(tokens: Tokens, copies: Callable[[Count], Count]) -> Bytes:
        """`copies` of each token are a function of its active experts."""
        each = [
            _dispatch_and_combine(layers, tokens, copies(experts.active), experts.input_width(view.hidden), width)
            for layers, experts, *_ in groups
        ]
        return by_degree(view.expert_tp_groups, 1, lambda: 0 * total(each), lambda: total(each))

    if not view.ep:  # every GPU has a slice of every expert, so all tokens are gathered and their outputs scattered
        return _exchange("expert_exchange", all_gather(moved(batch.routed, lambda _: 1), gpus), link, collectives)

    # Each GPU sends its share of the rank's tokens; the fullest sends at least one. In decode, so do PCP ranks.
    tokens = total([ceil_div(s.tokens, view.tp * (view.pcp if s.decoding else 1)) for s in batch.segments])
    tokens = named("tokens_per_gpu", "token", tokens)
    to_gpus = named("to_gpus", "B", moved(tokens, lambda active: _destinations(gpus, active)))

    def in_one_node() -> Seconds:
        return transfer_floor(to_gpus, gpu.link(1).bandwidth)

    def across_nodes() -> Seconds:  # a token crosses the network once for each node, and is passed on inside it
        nodes = named("nodes", "", ceil_div(gpus, gpu.gpus_per_node))
        to_nodes = named("to_nodes", "B", moved(tokens, lambda active: _destinations(nodes, active)))
        if plain(gpu.gpus_per_node) == 1:
            return transfer_floor(to_nodes, gpu.network_bandwidth)
        return _slower_link(to_gpus, gpu.link(1).bandwidth, to_nodes, gpu.network_bandwidth)

    networked = gpu.spec.network_bandwidth is not None
    floor = by_degree(gpus, gpu.gpus_per_node, in_one_node, across_nodes) if networked else in_one_node()
    direct = transfer_floor(all_gather(moved(tokens, lambda active: minimum(active, gpus)), gpus), link.bandwidth)
    return Exchange("expert_exchange", to_gpus, link, collectives, named("expert_exchange", "s", floor), direct)


def _pcp_gather(view: View, segment: Segment) -> Iterator[Exchange]:
    """Every PCP rank needs the KV of all the new tokens."""
    if stored := [held for held in layer_caches(view).caches if held.cache.stored]:
        tokens = segment.requests * segment.new
        new = total([_new_kv(n, tokens, row if c.ratio is None else row / c.ratio) for n, c, row, _ in stored])
        link = group_link(view.gpu, view.pcp, view.tp)
        yield _exchange("pcp_gather", all_gather(new, view.pcp), link, total([held.layers for held in stored]))


class _DcpGroup(NamedTuple):
    attending: list[HeldCache]
    layers: Count
    link: Link


@once_per_spec
def _dcp_group(view: View) -> _DcpGroup:
    """A group inside one TP group is contiguous. One that spans PCP ranks takes GPUs at even steps."""
    attending = [held for held in layer_caches(view).caches if held.cache.part == "attention"]
    groups = view.dcp_within_tp
    stride = 1 if groups is view.dcp else by_degree(view.dcp, groups, lambda: 1, lambda: floor_div(view.tp, groups))
    return _DcpGroup(attending, total([held.layers for held in attending]), group_link(view.gpu, view.dcp, stride))


def _dcp_exchanges(view: View, segment: Segment) -> list[Exchange]:
    (attending, layers, link), groups = _dcp_group(view), view.dcp_within_tp
    if not attending:
        return []
    if not segment.decoding:  # every GPU needs the whole cached context
        context = sizes(LayerCaches(layer_caches(view).caches, []), segment.context, segment.requests).total
        return [_exchange("dcp_gather", all_gather(context, view.dcp), link, layers)]
    # The cache stays put: queries go to the shards, and partial outputs are merged by their log-sum-exp.
    queries, outputs = [], []
    for count, cache, _, heads in attending:
        queries.append(_queries(count, segment.tokens, heads * groups, cache.key_dim))
        outputs.append(_partial_outputs(count, segment.tokens, heads * groups, cache.value_dim))
    merge = _exchange("dcp_outputs", all_gather(total(outputs), view.dcp), link, layers)
    if not splits(groups):
        return [merge]
    return [_exchange("dcp_queries", all_gather(total(queries), groups), link, layers), merge]
