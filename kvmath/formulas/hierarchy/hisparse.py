"""HiSparse: a hot buffer and the indexer keys on the GPU, and the whole history of sparse attention in a tier."""

from collections.abc import Iterator

import numpy as np

from ..._core.dimensions import TOKEN, Bytes, BytesPerToken, Constant, Count, Tokens
from ..._core.terms import by_degree, formula, if_at_most, maximum, minimum, named, plain, total
from ...specs.hardware_views import TierView
from ...specs.layers.blocks import largest_top_k
from ...specs.placement import HiSparse
from ...specs.spec import assumptions
from ...specs.view import View
from ..batch import Batch, Segment
from ..kv_cache import HeldCache, LayerCaches, layer_caches, rows_kept, rows_per_gpu, sizes, unsharded_caches
from ..roofline import Transfer, tier_bandwidth, transfer_floor
from .placement import Fill, Hbm, requests_per_rank

_ONE_BYTE = Constant(1, "B")  # a compressed history is empty until its first row
# Hot rows over top-k, and the share of selected rows missed: one LongBench v2 request on GLM-5.1 (arXiv:2608.07009).
_PUBLISHED_MISS_RATES = {1: 0.30, 2: 0.134, 4: 0.067}


@formula
def _misses(queries: Tokens, miss_rate: Count, top_k: Tokens, rows: Tokens, hot_rows: Tokens) -> Tokens:
    """No more rows can miss than lie outside the hot buffer."""
    return minimum(queries / TOKEN * miss_rate * top_k, maximum(rows - hot_rows, 0))


@formula
def _fetched(layers: Count, requests: Count, misses: Tokens, row: BytesPerToken) -> Bytes:
    return layers * requests * misses * row


@formula
def _hybrid(in_hbm: Count, hbm_limit: Count, tier_limit: Count) -> Count:
    """Offloading is used only where it holds more."""
    return maximum(in_hbm, minimum(hbm_limit, tier_limit))


def top_k(view: View) -> int:
    return largest_top_k(held.cache for held in layer_caches(view).caches)


def history_bytes(view: View, context: Tokens) -> Bytes:
    """One request's part of the tier. GPUs that hold copies of a cache share one copy there."""
    sparse = [held for held in unsharded_caches(view).caches if held.cache.top_k is not None]
    return named("tier_per_request", "B", sizes(LayerCaches(sparse, []), context).attention)


class InTier(Hbm):
    tier: TierView
    hot_rows: Constant

    def __init__(self, view: View, spec: HiSparse) -> None:
        super().__init__(view)
        self.tier = TierView.of(spec.tier)
        assert view.hot_rows
        self.hot_rows = view.hot_rows
        self.miss_rate = _published_miss_rate(self.hot_rows / top_k(view)) if spec.miss_rate is None else spec.miss_rate
        self._miss_rate_is_assumed = spec.miss_rate is None

    def fill(self, budgets: dict[str, Bytes], context: Tokens) -> Fill:
        whole, offloaded = self._fill(budgets, context, None), self._fill(budgets, context, self.hot_rows)
        in_hbm, hbm_limit = named("in_hbm", "", whole.requests), named("hbm_limit", "", offloaded.requests)
        history, dp = history_bytes(self.view, context), self.view.dp
        room = self.tier.capacity_of(self.view) / dp
        tier_limit = named("tier_limit", "", requests_per_rank(room, maximum(history, _ONE_BYTE)))
        requests = _hybrid(in_hbm, hbm_limit, tier_limit)
        return Fill(
            requests,
            # Where offloading holds no more, requests stay whole.
            per_request=if_at_most(maximum(requests, 1), in_hbm, whole.per_request, offloaded.per_request),
            tier_binds=plain(requests) < plain(hbm_limit),
            tier_per_request=history,
            smallest_pool=if_at_most(hbm_limit, in_hbm, 0, hbm_limit) * dp * history,
        )

    def transfers(self, batch: Batch, overhead: Bytes) -> dict[str, Transfer]:
        """A batch that fits in HBM fetches nothing. Once it does not, every request is charged for its misses."""
        if not batch.decodes:
            return {}
        budgets, fetches = self.budgets(overhead), []
        sparse = [held for held in layer_caches(self.view).caches if held.cache.top_k is not None]
        for segment in batch.decodes:
            in_hbm = named("in_hbm", "", self._fill(budgets, segment.context, None).requests)
            missed = total([self._missed(held, segment) for held in sparse])
            fetches.append(if_at_most(segment.resident, in_hbm, 0, missed))
        size = total(fetches)
        return {"kv_fetch": Transfer(size, transfer_floor(size, tier_bandwidth(self.tier, self.view.gpus)))}

    def notes(self) -> Iterator[str]:
        if self._miss_rate_is_assumed:
            yield f"The miss rate of {self.miss_rate:.1%} is from figures published for one request."
        yield "A batch that fits in HBM fetches nothing. Once it does not, every request is charged for its misses."
        yield from assumptions(self.tier.spec, "bandwidth_per_gpu", "total_bandwidth")

    def _missed(self, held: HeldCache, segment: Segment) -> Bytes:
        assert held.cache.top_k is not None
        rows, dcp = rows_kept(held.cache, segment.end), self.view.dcp
        misses = _misses(segment.queries, self.miss_rate, held.cache.top_k, rows, self.hot_rows)
        on_gpu = by_degree(dcp, 1, lambda: misses, lambda: rows_per_gpu(misses, dcp))
        return _fetched(held.layers, segment.requests, on_gpu, held.row)


def _published_miss_rate(hot_rows_over_top_k: float) -> float:
    """It follows the published points on log scales, and stays level beyond them."""
    multiples, rates = np.log(list(_PUBLISHED_MISS_RATES.items())).T
    return round(float(np.exp(np.interp(np.log(hot_rows_over_top_k), multiples, rates))), 4)
