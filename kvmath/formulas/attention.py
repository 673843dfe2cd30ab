"""The arithmetic and the traffic of attention over one kind of cache.

    flops     = 2 x layers x heads x (key_dim + value_dim) x pairs
    bytes     = layers x (rows x row + queries x heads x (key_dim + value_dim) x 2 B)
    intensity = flops / bytes

A pair is a query and a key that it sees. On one GPU, `heads` is heads / tp, and `queries` is tokens / pcp. Sparse MLA
reads `top_k` rows for every query, and TP does not split a row, so for each query

    intensity = 2 x (heads / tp) x (key_dim + value_dim) x top_k
                / (top_k x (row + 4 B) + (heads / tp) x (key_dim + value_dim) x 2 B)

TP divides the FLOPs and leaves the rows, so intensity falls almost as 1 / tp. PCP divides both, so intensity stays.

Source: vLLM's blog, "GLM-5.3 Optimizations, Part 2", October 2026.
"""

from dataclasses import dataclass

from .._core.dimensions import TOKEN, Bytes, BytesPerToken, Constant, Count, Flops, Pairs, Tokens
from .._core.terms import floor_div, formula, minimum, named, splits, total
from ..specs.dtypes import ACTIVATION
from ..specs.layers.blocks import Cache, Expanded
from ..specs.view import View
from .batch import Segment
from .kv_cache import HeldCache, rows_kept, rows_per_gpu
from .roofline import MULTIPLY_ADD

_PER_PAIR = Constant(2, "FLOP/token^2")
_ROW_INDEX = Constant(4, "B/token")


@formula
def causal_pairs(queries: Tokens, end: Tokens) -> Pairs:
    return queries * (end - (queries - TOKEN) / 2)


@formula
def _capped_pairs(position: Tokens, cap: Tokens) -> Pairs:
    """The sum of min(i, cap) over the positions i up to this one."""
    return minimum(position, cap) * (position - (minimum(position, cap) - TOKEN) / 2)


@formula
def _chunked_pairs(position: Tokens, chunk: Tokens, in_last: Tokens) -> Pairs:
    return ((position - in_last) * (chunk + TOKEN) + in_last * (in_last + TOKEN)) / 2


@formula
def _compressed_pairs(position: Tokens, ratio: Count, rows: Tokens) -> Pairs:
    """The sum of min(i // ratio, rows) over the positions i up to this one."""
    return rows * (position + TOKEN - ratio * (rows + TOKEN) / 2)


@formula
def _into_chunk(position: Tokens, chunk: Tokens) -> Tokens:
    return position - chunk * floor_div(position, chunk)


@formula
def _rows_selected(rows: Tokens, top_k: Tokens) -> Tokens:
    return minimum(rows, top_k)


@formula
def _rows_in_window(end: Tokens, window: Tokens, queries: Tokens) -> Tokens:
    return minimum(end, window + queries - TOKEN)


@formula
def _flops(layers: Count, requests: Count, heads: Count, pairs: Pairs, key_dim: Count, value_dim: Count) -> Flops:
    return _PER_PAIR * layers * heads * (key_dim + value_dim) * requests * pairs


@formula
def _expansion(layers: Count, requests: Count, rows: Tokens, heads: Count, rank: Count, width: Count) -> Flops:
    return MULTIPLY_ADD * layers * heads * rank * width * requests * rows


@formula
def _cheaper_form(absorbed: Flops, expanded: Flops, expansion: Flops) -> Flops:
    """MLA works on the latent itself, or expands it to keys and values and does less for each pair."""
    return minimum(absorbed, expanded + expansion)


@formula
def _indexed_row(row: BytesPerToken, row_index: BytesPerToken) -> BytesPerToken:
    return row + row_index


@formula
def _kv_read(layers: Count, requests: Count, rows: Tokens, row: BytesPerToken) -> Bytes:
    return layers * row * requests * rows


@formula
def _queries_and_outputs(layers: Count, tokens: Tokens, heads: Count, key_dim: Count, value_dim: Count) -> Bytes:
    return layers * heads * (key_dim + value_dim) * ACTIVATION * tokens / TOKEN


@dataclass(slots=True)
class Reading:
    flops: Flops
    kv_read: Bytes
    queries_and_outputs: Bytes


def summed(readings: list[Reading]) -> Reading:
    if len(readings) == 1:
        return readings[0]
    return Reading(
        total([read.flops for read in readings]),
        total([read.kv_read for read in readings]),
        total([read.queries_and_outputs for read in readings]),
    )


def reading(view: View, held: HeldCache, segment: Segment) -> Reading:
    """The work of one segment's queries on one GPU."""
    layers, cache, row, heads = held
    pairs, rows = _pairs_and_rows(cache, segment)
    if segment.decoding and splits(view.dcp):  # a GPU applies its DCP group's queries to its own part of the rows
        rows = rows_per_gpu(rows, view.dcp)
        pairs = rows * TOKEN if segment.one_query else pairs / view.dcp
        if cache.part == "attention" and splits(view.dcp_within_tp):
            heads = heads * view.dcp_within_tp

    key_dim, value_dim = cache.key_dim, cache.value_dim
    flops = _flops(layers, segment.requests, heads, pairs, key_dim, value_dim)
    if cache.expanded and not segment.decoding:
        key_dim, value_dim = cache.expanded.nope_dim + cache.expanded.rope_dim, cache.expanded.value_dim
        expanded = named("expanded", "FLOP", _flops(layers, segment.requests, heads, pairs, key_dim, value_dim))
        expansion = _expand_cached(held, cache.expanded, segment)
        flops = _cheaper_form(named("absorbed", "FLOP", flops), expanded, expansion)
    if cache.top_k is not None:
        row = _indexed_row(row, _ROW_INDEX)
    return Reading(
        flops,
        _kv_read(layers, segment.requests, rows, row),
        _queries_and_outputs(layers, segment.tokens, heads, key_dim, value_dim),
    )


def _expand_cached(held: HeldCache, shapes: Expanded, segment: Segment) -> Flops:
    """New tokens are expanded by the projections, so only the cached ones cost more."""
    width = shapes.nope_dim + shapes.value_dim
    rows = rows_kept(held.cache, segment.context)
    return _expansion(held.layers, segment.requests, rows, held.heads, shapes.rank, width)


def _pairs_and_rows(cache: Cache, segment: Segment) -> tuple[Pairs, Tokens]:
    """For one request. A dense cache is read once for all of its queries, and a sparse one once for each."""
    queries, end = segment.queries, segment.end
    if cache.chunk is not None:
        rows = _into_chunk(end - queries, cache.chunk) + queries
    elif cache.window is not None and not segment.one_query:
        rows = _rows_in_window(end, cache.window, queries)
    else:
        rows = _selected(cache, end)
    if segment.one_query:
        return rows * TOKEN, rows
    pairs = _pairs(cache, queries, end)
    return pairs, rows if cache.top_k is None else pairs / TOKEN


def _selected(cache: Cache, position: Tokens) -> Tokens:
    rows = rows_kept(cache, position)
    return rows if cache.top_k is None else _rows_selected(rows, cache.top_k)


def _pairs(cache: Cache, queries: Tokens, end: Tokens) -> Pairs:
    """Those of the `queries` positions that finish at `end`."""
    cap = cache.top_k if cache.window is None else cache.window

    def up_to(position: Tokens) -> Pairs:
        if cache.ratio is not None:
            return _compressed_pairs(position, cache.ratio, _selected(cache, position))
        if cache.chunk is not None:
            return _chunked_pairs(position, cache.chunk, _into_chunk(position, cache.chunk))
        assert cap is not None
        return _capped_pairs(position, cap)

    if cap is None and cache.chunk is None and cache.ratio is None:
        return causal_pairs(queries, end)
    to_end = named("pairs_to_end", "token^2", up_to(end))
    return named("pairs", "token^2", to_end - named("pairs_before", "token^2", up_to(end - queries)))
