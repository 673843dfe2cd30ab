"""How vLLM cuts its pool into blocks, and how many a request of the longest length reserves.

All groups of layers draw on one pool of equal blocks, so unlike layers are padded to fit.
"""

import math
from collections import Counter
from typing import NamedTuple

from ..._core.dimensions import TOKEN, Bytes, Constant, Count, Tokens
from ..._core.terms import ceil_div, folded, minimum, plain, solved, splits, total
from ...formulas.hierarchy.placement import placement_of
from ...formulas.kv_cache import LayerCaches, layer_caches, require_cache, stage_caches
from ...specs.layers.attention import CompressedAttention, LatentAttention
from ...specs.layers.blocks import Cache
from ...specs.layers.recurrent import DeltaNet, Mamba2
from ...specs.model import layer_order
from ...specs.spec import once_per_spec
from ...specs.view import View
from .backends import FROM_HOPPER, as_cached, backends, main_backend
from .versions import Rules

_COMPRESSED_BLOCK, _WINDOW_BLOCK = 256, 64  # tokens, for DeepSeek-V4


class Reserve(NamedTuple):
    """What a request takes in like groups of layers: the last `span` tokens and those in flight, in whole blocks."""

    groups: float
    block_tokens: int
    span: float = math.inf
    spare_blocks: int = 0


class Paging(NamedTuple):
    block_bytes: list[Bytes]  # on each pipeline stage
    block_tokens: int  # as the attention backend sets it
    groups: int
    reserves: list[Reserve]
    fixed_blocks: int = 0  # of a request, whatever its length
    shards: Count = 1  # among which a request's tokens are dealt
    padding_layers: int = 0

    def request_blocks(self, length: Tokens, in_flight: int) -> Count:
        """Summed over groups. `in_flight` tokens may be scheduled before any block behind a window is freed."""
        length = ceil_div(length, self.shards) if splits(self.shards) else length
        blocks = []
        for groups, tokens, span, spare in self.reserves:
            kept = length if span == math.inf else minimum(Constant(span + in_flight, "token"), length)
            blocks.append(groups * (ceil_div(kept, Constant(tokens, "token")) + spare))
        return folded(
            "request_blocks", "", ceil_div(total(blocks) if blocks else 0 * length / TOKEN, 1) + self.fixed_blocks
        )

    @property
    def checkpoints(self) -> bool:
        """Whether a prefix needs more than its blocks of full attention."""
        return bool(self.fixed_blocks) or any(reserve.spare_blocks for reserve in self.reserves)


class _Kind(NamedTuple):
    """Layers that can share blocks. A recurrent kind has a `state` in place of a `row`."""

    row: float = 0
    window: int | None = None
    chunk: int | None = None
    state: float = 0


class _Held(NamedTuple):
    """Like layers' cache, in the plain numbers that paging branches on."""

    layers: int
    row: float
    cache: Cache


def _ceil(size: float, unit: float) -> int:
    return int(plain(ceil_div(size, unit)))


def _caches(held: LayerCaches) -> list[_Held]:
    return [_Held(plain(item.layers), plain(item.row), item.cache) for item in held.caches]


@once_per_spec
def paging_of(view: View, rules: Rules, prefix_caching: bool) -> Paging:
    require_cache(view, "vLLM sizes no pool")
    cached = as_cached(view.untraced())
    if cached.has(CompressedAttention):
        paging = _compressed_paging(cached, rules)
    else:
        tokens = block_tokens(cached, rules, prefix_caching=prefix_caching)
        kinds, shards = _kinds(cached, rules)[0], view.dcp * view.pcp if rules.pcp_shards_kv else view.dcp
        if placement_of(cached).tier:
            paging = _hisparse_paging(cached, rules, tokens)
        elif len({kind._replace(row=0) for kind in kinds}) > 1 or any(kind.state for kind in kinds):
            paging = _mixed_paging(cached, rules, tokens, prefix_caching)._replace(shards=shards)
        else:
            stages = stage_caches(view if cached is view.untraced() else cached).values()
            rows = ([held.layers * held.row for held in stage.caches if held.cache.stored] for stage in stages)
            sizes = [folded("block_bytes", "B", Constant(tokens, "token") * total(row)) if row else 0 for row in rows]
            return Paging(sizes, tokens, 1, [_reserve(next(iter(kinds)), 1, tokens)], shards=shards)
    # Padding and grouping follow from the layout by no formula.
    return paging._replace(block_bytes=[solved("block_bytes", "B", size, view.gpus) for size in paging.block_bytes])


def host_pools(view: View, rules: Rules) -> int:
    """How many pools HiSparse pins in the tier. Each holds the whole history of its DP rank's requests."""
    nodes = _ceil(view.tp, view.gpus_per_host)
    shared = view.pcp == 1 and (nodes == 1 or rules.host_pool_on_each_node)
    return view.dp * (nodes if shared else view.tp * view.pcp)


def block_tokens(view: View, rules: Rules, *, prefix_caching: bool) -> int:
    """The release's default, raised to what the backends take, and then until an attention page holds a state."""
    tokens = max([rules.block_tokens, *(backend.block_tokens for backend in backends(view, rules) if backend)])
    if any(held.cache.part == "indexer" for held in layer_caches(view).caches):
        tokens = 64 if view.has_sparse_mla else 128
    kinds, _ = _kinds(view, rules)
    row, state = max(kind.row for kind in kinds), max(kind.state for kind in kinds)
    if not (row and state):
        return tokens
    if view.has(LatentAttention):
        tokens = max(tokens, 128)
    if prefix_caching and view.has(DeltaNet) and _checkpoints_states(view, rules):
        tokens = max(tokens, 64)  # its prefill kernel yields a state every so many
    return tokens * _ceil(state, tokens * row)


def _checkpoints_states(view: View, rules: Rules) -> bool:
    """Whether prefix caching saves a state in the middle of a prefill, which takes one more page."""
    if rules.checkpoints_every_state:
        return True
    if view.has(DeltaNet):  # only in FlashInfer's prefill kernel
        return rules.checkpoints_delta_nets and view.gpu.architecture in FROM_HOPPER
    return rules.checkpoints_mamba2 and view.has(Mamba2)


@once_per_spec
def _kinds(view: View, rules: Rules) -> tuple[Counter[_Kind], list[Counter[_Kind]]]:
    """How many layers are of each kind: along the whole pipeline, and on each stage."""
    drafts = view.drafter or (view.mtp and view.model.mtp_layers)
    chunks_save = rules.chunked_layers_save_with_drafts if drafts else rules.chunked_layers_save_memory

    def count(held: LayerCaches) -> Counter[_Kind]:
        kinds: Counter[_Kind] = Counter()
        for layers, row, cache in _caches(held):
            if cache.stored:
                kinds[_Kind(row, plain(cache.window), plain(cache.chunk) if chunks_save else None)] += layers
        for item in held.states:  # the convolution keeps one more column for each draft token
            state = item.state.size + view.draft_tokens * item.state.conv_column
            kinds[_Kind(state=plain(state))] += plain(item.layers)
        return kinds

    return count(layer_caches(view)), [count(stage) for stage in stage_caches(view).values()]


def _reserve(kind: _Kind, groups: float, tokens: int) -> Reserve:
    return (
        Reserve(groups, tokens, kind.window - 1, 1) if kind.window else Reserve(groups, tokens, kind.chunk or math.inf)
    )


def _mixed_paging(view: View, rules: Rules, tokens: int, prefix_caching: bool) -> Paging:
    """Pages are made equal, and then each kind is cut into groups of one size."""
    kinds, stages = _kinds(view, rules)
    page = max(max(tokens * kind.row, kind.state) for kind in kinds)
    fewest, most = min(kinds.values()), max(kinds.values())
    size = most if most < rules.padding_tolerated * fewest else fewest
    groups = {kind: _ceil(layers, size) for kind, layers in kinds.items()}

    states = 1 + view.draft_tokens  # the running one, and one for each draft
    if prefix_caching:
        states += 2 if _checkpoints_states(view, rules) else 1
    reserves = [  # a page that is not padded takes more tokens
        _reserve(kind, count, tokens if page % (tokens * kind.row) else int(page / kind.row))
        for kind, count in groups.items()
        if not kind.state
    ]
    pages = [max((_ceil(layers, groups[kind]) for kind, layers in stage.items()), default=0) for stage in stages]
    return Paging(
        block_bytes=[count * page for count in pages],
        block_tokens=tokens,
        groups=sum(groups.values()),
        reserves=reserves,
        fixed_blocks=states * sum(count for kind, count in groups.items() if kind.state),
        padding_layers=size * sum(groups.values()) - sum(kinds.values()),
    )


def _compressed_paging(view: View, rules: Rules) -> Paging:
    """DeepSeek-V4: a block holds 256 tokens of every compressed cache. Windows and buffers take whole blocks too."""
    whole = layer_caches(view)
    windows = [held for held in _caches(whole) if held.cache.window]
    layers, row, window = sum(held.layers for held in windows), windows[0].row, plain(windows[0].cache.window)
    alignment = 512 if row % 512 == 0 else 576

    def page(held: _Held) -> int:
        rows = _COMPRESSED_BLOCK / plain(held.cache.ratio) if held.cache.ratio else _WINDOW_BLOCK
        return alignment * _ceil(rows * held.row, alignment)

    def block(stage: LayerCaches) -> float:
        compressed = [held for held in _caches(stage) if held.cache.ratio]
        return sum(held.layers * page(held) for held in compressed or _caches(stage))

    window_page, compressors = page(windows[0]), Counter[tuple[int, bool]]()
    for group in view.groups:
        if isinstance(mixer := group.mixer, CompressedAttention) and mixer.ratio:
            compressors[mixer.ratio, mixer.overlap] += group.count
    window_groups, extra_pages = _ceil(layers * window_page, block(whole)), 0
    weights: list[float] = [window_groups, *(1 for _ in compressors)]
    if not rules.sums_whole_blocks:  # groups were weighted by their bytes, and windows could add pages to a block
        keys = max((page(held) for held in _caches(whole) if held.cache.part == "indexer"), default=0)
        buffers = [count * (window_page + keys * overlap) for (_, overlap), count in compressors.items()]
        weights = [size / block(whole) - 1e-12 for size in (layers * window_page, *buffers)]
        overlapping = sum(count for (_, overlap), count in compressors.items() if overlap)
        extra_pages = max([_ceil(layers, 2), *compressors.values()]) - overlapping
    # The tokens that a compressor has yet to pool are paged as a sliding window.
    spans = [(window, _WINDOW_BLOCK), *((2 * ratio, 4) if overlap else (ratio, 8) for ratio, overlap in compressors)]
    reserves = [_reserve(_Kind(window=span), n, tokens) for n, (span, tokens) in zip(weights, spans, strict=True)]
    sizes: list[Bytes] = [block(stage) + extra_pages * window_page for stage in stage_caches(view).values()]
    groups = 1 + window_groups + len(compressors)
    return Paging(sizes, _COMPRESSED_BLOCK, groups, [Reserve(1, _COMPRESSED_BLOCK), *reserves])


def _hisparse_paging(view: View, rules: Rules, tokens: int) -> Paging:
    """A block holds every layer's indexer keys, or the hot rows of one group of layers."""
    caches = _caches(layer_caches(view))
    row = max(held.row for held in caches)
    page = tokens * row
    keys = tokens * sum(held.layers * held.row for held in caches if held.cache.part == "indexer")
    groups = [0]  # layers in each: as many whole runs as fit in the room of the keys
    for run in _indexer_runs(view):
        if groups[-1] and (groups[-1] + run) * page > keys:
            groups.append(0)
        groups[-1] += run
    stride = row * main_backend(view, rules).stride_rows
    size = stride * _ceil(max(keys, page * max(groups)), stride)
    reserves = [Reserve(1, tokens), Reserve(len(groups), tokens, span=0)]
    return Paging([size], tokens, 1 + len(groups), reserves, len(groups) * _ceil(plain(view.hot_rows), tokens))


def _indexer_runs(view: View) -> list[int]:
    """The lengths of the runs of layers that share one indexer."""
    drafts = [group for group in view.groups[len(view.model.layers) :] for _ in range(group.count)]
    runs: list[int] = []
    for group in [view.groups[place] for place in layer_order(view.model)] + drafts:
        if getattr(group.mixer, "indexer", None) or not runs:
            runs.append(0)
        runs[-1] += 1
    return runs
