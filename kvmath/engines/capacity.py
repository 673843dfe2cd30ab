"""What fits on a deployment.

kv_budget = memory x utilization - weights - overhead
requests  = dp x floor(kv_budget / one request, as the engine pages it)
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.arguments import Counts, counts
from .._core.calls import Call
from .._core.dimensions import Count, Tokens
from .._core.errors import KvmathError
from .._core.records import Bools, Field, Ints, MaybeMeasured, Measured, Words, inputs_text
from .._core.search import largest
from .._core.tables import Table
from .._core.terms import formula, plain, word_where
from .._core.units import Quantity, measured
from ..formulas.hierarchy.placement import placement_of
from ..formulas.memory import MemoryBudget
from ..formulas.records import DeploymentRecord, beyond_limit, pim_notes
from ..specs.deployment import Deployment, label
from ..specs.spec import assumptions
from ..specs.view import View, view_of
from . import Engine, engine_of
from .log import memory_notes
from .startup import Startup, start


@formula
def _max_concurrency(held_per_rank: Count, dp: Count) -> Count:
    return held_per_rank * dp


class _Capacity:
    """The sizes are exact, and unpaged. The counts and the verdict are the engine's."""

    def __init__(self, view: View, engine: Engine, context: Tokens) -> None:
        self.startup = startup = start(engine, view, context)
        self.overhead = startup.read(lambda one: one.overhead_at("likely"))
        self.kv_budget = startup.read(lambda one: one.available_kv)
        self.fits = startup.read(lambda one: one.fits)
        self.max_concurrency = _max_concurrency(startup.read(lambda one: one.likely.pool.requests(context)), view.dp)
        self.unpaged = sizes = MemoryBudget(startup.view, self.overhead, context)
        self.weights, self.per_request = sizes.weights, sizes.per_request
        self.tier_per_request, self.smallest_pool = sizes.tier_per_request, None
        if sizes.smallest_pool is not None:
            self.smallest_pool = startup.read(lambda one: one.likely.pool.smallest_tier(context))

    @property
    def kv_budget_low(self) -> Any:
        return self.startup.read(lambda one: one.available_kv_low)

    @property
    def kv_budget_high(self) -> Any:
        return self.startup.read(lambda one: one.available_kv_high)

    @property
    def verdict(self) -> Any:
        return self.startup.read(lambda one: one.verdict)

    @property
    def limit(self) -> Any:
        def limit(one: Startup) -> Any:
            memory = word_where(one.likely.pool.tier_binds(one.context), "tier", "hbm")
            return word_where(one.too_long, "context", "engine" if one.refusal else memory)

        return word_where(self.unpaged.overcommitted, "weights", self.startup.read(limit))

    def started_at(self, context: int) -> Startup:
        view = self.startup.view.untraced()
        return start(self.startup.engine, view, context, max_model_len=view.args.max_model_len and context)

    @functools.cached_property
    def max_context(self) -> int:
        return largest(lambda n: bool(self.started_at(n).fits), self.startup.view.model.max_context or 2**40)


class Capacity(DeploymentRecord):
    """What fits. `limit` is `hbm`, `tier`, `weights` (no room is left), `context` (too long) or `engine` (refused)."""

    __slots__ = ()

    weights = MaybeMeasured("B", "per GPU", explained=False)
    overhead = MaybeMeasured("B", "per GPU, an estimate")
    kv_budget = Measured("B", "per GPU")
    kv_budget_low = Measured("B", "low end of its range", explained=False)
    kv_budget_high = Measured("B", "high end of its range", explained=False)
    per_request = Measured("B", "of KV per GPU")
    tier_per_request = MaybeMeasured("B", "in the tier")
    smallest_pool = MaybeMeasured("B", "the smallest tier that is not the limit")
    fits = Field[Bools]("at the central estimate", kind=bool)
    verdict = Field[Words]("yes, tight or no, across the range")
    max_concurrency = Field[Ints]("requests on the whole deployment", kind=int, explained=True)
    max_context = Field[Ints]("tokens, for one request", kind=int)
    limit = Field[Words]()

    @property
    def kv_budget_range(self) -> tuple[Quantity, Quantity]:
        return self.kv_budget_low, self.kv_budget_high

    @property
    def settings(self) -> dict[str, int]:
        """The engine's settings that were left out, and with whose defaults the server would not start."""
        return dict(self._call.result.startup.settings)

    def _remark(self, field: Field[Any]) -> str:
        result, startup = self._call.result, self._call.result.startup
        if field.name == "verdict" and startup.settings:
            return f"with {startup.engine.flags(startup.view, startup.settings)}"
        if field.name == "max_context" and result.max_context:
            longest = result.started_at(result.max_context)
            settings = {name: value for name, value in longest.settings.items() if name != "max_model_len"}
            if settings and settings != startup.settings:
                flags, budget = startup.engine.flags(longest.view, settings), measured(plain(longest.available_kv), "B")
                return f"{field.remark}, with {flags} and so a kv_budget of {budget}"
        return field.remark

    def _tables(self) -> list[Table]:
        said = set(self._call.result.startup.setting_notes())  # beside the verdict
        return [table._replace(notes=[n for n in table.notes if n not in said]) for table in super()._tables()]

    def _columns(self) -> dict[str, Any]:
        return super()._columns() | {"engine": self._call.specs["engine"].name} | self.settings

    def _title(self) -> str:
        return f"Capacity of {label(self._view.deployment)}: {inputs_text(self._call.numbers)}"

    def _notes(self) -> Iterator[str]:
        startup, context = self._call.result.startup, self._call.numbers["context"]
        view, placement = startup.view, placement_of(startup.view)
        yield from beyond_limit(view.model, context)
        yield from startup.notes()
        if view.kv_cache_memory is not None and np.any(self._call.result.unpaged.overcommitted):
            yield "kv_cache_memory is more than the weights and overhead leave free."
        elif view.kv_cache_memory is not None and np.any(
            startup.read(lambda one: one.fits & ~np.bool_(one.worst.suffices))
        ):
            yield "A request fills the pool exactly, and the engine holds one block back: ask for a block less."
        if view.pp > 1:
            yield "Each size is that of the stage where it is tightest; the counts are worked out stage by stage."
        if placement.tier:
            yield from assumptions(placement.tier.spec, "capacity", "capacity_per_host")
        if placement.stack:
            yield "The budget includes the PIM layers. KV beyond them is stored at the stack's cold_bits, if any."
            yield from pim_notes(placement.stack)
        yield from memory_notes(startup)


def capacity(deployment: Deployment, *, context: Counts | None = None, engine: str | None = None) -> Capacity:
    """What fits: kv_budget = memory x utilisation - weights - overhead, divided among requests of `context` tokens.

    `context` defaults to the deployment's `max_model_len`, or else to the model's longest. The overhead is an estimate
    for `engine`, such as `"vllm 0.33"`, and `verdict` is `tight` where the ends of its range disagree. The counts are
    those of the engine's pool, with its paging and reserves, and what the engine refuses does not fit.

    >>> from kvmath import Deployment
    >>> capacity(Deployment("llama-3.1-8b", "h100", kv_cache_memory="10 GiB"), context="8K").max_concurrency
    10
    """
    view = view_of(deployment)
    if (tokens := view.args.max_model_len or view.model.max_context if context is None else context) is None:
        raise KvmathError("context: is required, since the model has no max_context")
    return Capacity(Call(_sized, {"view": view, "engine": engine_of(engine)}, {"context": counts("context", tokens)}))


def _sized(*, view: View, engine: Engine, context: Tokens) -> _Capacity:
    """A `Call` takes the unit of `context` from this signature."""
    return _Capacity(view, engine, context)
