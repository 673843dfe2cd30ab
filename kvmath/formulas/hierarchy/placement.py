"""All the KV in the GPU's own memory. The other placements change parts of this one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._core.dimensions import Bytes, Count, Tokens
from ..._core.terms import floor_div, formula, maximum, named, smallest_of
from ...specs.hardware_views import StackView, TierView
from ...specs.placement import HiSparse, Pim
from ...specs.spec import once_per_spec
from ...specs.view import View
from ..attention import Reading
from ..batch import Batch
from ..kv_cache import Sizes, fullest, require_cache, sizes, stage_caches
from ..resident import stage_weights
from ..roofline import Transfer, Work


@formula
def _kv_budget(memory: Bytes, utilization: Count, weights: Bytes, overhead: Bytes) -> Bytes:
    return maximum(memory * utilization - weights - overhead, 0)


@formula
def requests_per_rank(kv_budget: Bytes, per_request: Bytes) -> Count:
    return floor_div(kv_budget, per_request)


class Fill(NamedTuple):
    """A DP rank that is full of like requests."""

    requests: Count
    per_request: Bytes  # on the fullest GPU
    tier_binds: Any = False
    tier_per_request: Bytes | None = None
    smallest_pool: Bytes | None = None  # the smallest tier that would not bind


class Hbm:
    tier: TierView | None = None  # that takes what the GPU does not keep
    stack: StackView | None = None  # that attends over what it holds

    def __init__(self, view: View) -> None:
        self.view = view

    @property
    def memory(self) -> Bytes:
        """Where the weights live."""
        return self.view.gpu.memory

    def budgets(self, overhead: Bytes) -> dict[str, Bytes]:
        """What the weights and `overhead` leave of that memory, on each of `view.stages`."""
        view = self.view
        if view.kv_cache_memory is not None:  # then a whiteboard model needs no weights
            return {stage.name: view.kv_cache_memory for stage in view.stages}
        weights = stage_weights(view)
        return {name: _kv_budget(self.memory, view.utilization, size, overhead) for name, size in weights.items()}

    def with_own_memory(self, budget: Bytes) -> Bytes:
        """A budget, with any memory for KV that the placement adds to the card."""
        return budget

    def fill(self, budgets: dict[str, Bytes], context: Tokens) -> Fill:
        return self._fill(budgets, context, hot_rows=None)

    def attention(self, work: Work, read: Reading, batch: Batch, overhead: Bytes) -> Work:
        """Attention as it runs here, given what it would be in HBM."""
        return work

    def transfers(self, batch: Batch, overhead: Bytes) -> dict[str, Transfer]:
        """The ops that a pass gains."""
        return {}

    def notes(self) -> Iterator[str]:
        """What a decode step assumes of it."""
        yield from ()

    def _fill(self, budgets: dict[str, Bytes], context: Tokens, hot_rows: Tokens | None) -> Fill:
        require_cache(self.view, "memory limits nothing")
        stages = stage_caches(self.view).items()
        requests = {name: sizes(held, context, 1, self.view.dcp, hot_rows) for name, held in stages if not held.empty}
        limits = {name: self._requests_held(budgets[name], request) for name, request in requests.items()}
        largest = fullest(requests)
        size = named("per_request", "B", largest.total) if largest.total is largest.attention else largest.total
        return Fill(smallest_of("requests_per_rank", "", limits), size)

    def _requests_held(self, budget: Bytes, request: Sizes) -> Count:
        return requests_per_rank(budget, request.total)


@once_per_spec
def placement_of(view: View) -> Hbm:
    """The others build on this file, and are loaded only when they are asked for."""
    match view.placement:
        case HiSparse() as spec:
            from .hisparse import InTier

            return InTier(view, spec)
        case Pim() as spec:
            from .pim import InStacks

            return InStacks(view, spec)
    return Hbm(view)
