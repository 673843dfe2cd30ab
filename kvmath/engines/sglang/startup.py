"""The memory lines of SGLang's start-up log. It profiles nothing: what is not static must hold the activations.

    available_kv = fraction x free memory before loading - weights
    tokens       = (available_kv - states) / cell
    cell         = full layers x row + ratio x sliding-window layers x row

Source: `mem_cache/kv_cache_configurator.py` and `model_executor/pool_configurator.py` of 1.0.1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.arguments import whole
from ..._core.dimensions import TOKEN, Bytes, BytesPerToken, Constant, Count, Tokens
from ..._core.errors import KvmathError
from ..._core.records import Field, Measured
from ..._core.terms import floor_div, formula, maximum, minimum, named, plain, smallest_of, solved, total
from ...formulas.kv_cache import NO_BYTES, LayerCaches, layer_caches, stage_caches
from ...formulas.memory import gpu_weights, if_known
from ...formulas.resident import stage_weights
from ...specs.deployment import Deployment, with_settings
from ...specs.layers.attention import CompressedAttention
from ...specs.layers.blocks import Cache
from ...specs.layers.recurrent import Recurrent
from ...specs.view import EngineArgs, View, view_of
from ..checkpoint import quantizes_on_load
from ..log import StartupLog
from ..logs import GIB
from ..pool import Pool, Space
from ..repacking import repacking_uncertainty
from ..startup import BatchLimits, End, Sizing, Startup
from .defaults import AITER_CONTEXT, NEWEST, Release, kept_for_media, request_limit, static_fraction, uses_aiter
from .families import has, vision_factor
from .flags import attention_ranks, draft_method, flags_of
from .loading import added_on_load
from .states import state_pool

if TYPE_CHECKING:
    from . import Sglang

_CONTEXT, _COLLECTIVES, _AMD_COLLECTIVES = 0.6 * GIB, 1.9 * GIB, 3.8 * GIB  # taken before the weights load
_SYSTEM = 5.5 * GIB  # the operating system's, on a DGX Spark
_LEAST_SPARE, _SAFE_SPARE = 0.5 * GIB, 1.5 * GIB  # outside the static share, for CUDA graphs and activations


@formula
def _available_kv(free_memory: Bytes, fraction: Count, weights: Bytes, repacking: Bytes) -> Bytes:
    return maximum(free_memory * fraction - weights - repacking, 0)


@formula
def _cell(layers: Count, row: BytesPerToken, rows_a_token: Count) -> BytesPerToken:
    return layers * row * rows_a_token


@formula
def _tokens(available_kv: Bytes, states: Bytes, cell: BytesPerToken, page: Tokens) -> Tokens:
    return floor_div(maximum(available_kv - states, 0), cell * page) * page


def free_memory(view: View) -> Bytes:
    """On the tightest rank, before loading. An estimate, from logs."""
    collectives = _AMD_COLLECTIVES if view.gpu.vendor == "amd" else _COLLECTIVES
    linked = view.untraced().server_gpus > 1 and view.gpu.link_bandwidth is not None
    taken = _CONTEXT + (collectives if linked else 0) + (_SYSTEM if view.gpu.spec.system_memory else 0)
    return named("free_memory", "B", view.gpu.memory - solved("taken", "B", taken, view.gpus, view.gpu.memory))


def needs_fp8_checkpoint(view: View) -> bool:
    """`--quantization fp8` loads all the weights as they are stored, and only then casts them."""
    view = view.untraced()
    casts = view.weight_dtype == "fp8" and quantizes_on_load(view)
    return bool(
        casts and if_known(lambda: plain(gpu_weights(view.replace(weight_dtype="auto")) - free_memory(view)) > 0)
    )


def uncertainty(view: View, release: Release, args: EngineArgs) -> tuple[float, float]:
    """How many bytes less, and how many more, the pools may get. Which kernels run varies with the image."""
    more, less = repacking_uncertainty(view)
    usual, memory = plain(added_on_load(view, release)), plain(view.gpu.memory)
    less += plain(added_on_load(view, release, fp32_scales=True)) - usual
    more += usual - plain(added_on_load(view, release, fp32_scales=False))
    unsure_of_fraction = vision_factor(view) is None and args.mem_fraction_static is None
    unsure = unsure_of_fraction or view.gpu.spec.system_memory or view.gpu.vendor == "amd"
    either = 0.3 * GIB + memory * (0.03 if unsure else 0.005)
    return less + either, more + either


class StaticStartup(Startup):
    """A `context` of 0 stands for a line that names none, and so needs only to start."""

    engine: Sglang

    @functools.cached_property
    def mem_fraction_static(self) -> Any:
        return static_fraction(self.view.untraced(), self.engine.release, self.args, self._context_length)

    @property
    def _context_length(self) -> Any:
        given = self.args.max_model_len or plain(self.context)
        return given if np.any(given) else self.view.model.max_context or 2048

    def _added(self, end: End) -> Bytes:
        """What loading adds to the weights, with the error of all our estimates at that end of the range."""
        added = added_on_load(self.view, self.engine.release)
        if end == "likely":
            return added
        less, more = uncertainty(self.view.untraced(), self.engine.release, self.args)
        return added + Constant(less if end == "worst" else -more, "B")

    @property
    def _fraction(self) -> Count:
        inputs = () if self.args.mem_fraction_static else (self.view.gpus, self.view.gpu.memory)
        return solved("fraction", "", self.mem_fraction_static, *inputs)

    def overhead_at(self, end: End) -> Bytes:
        unused = self.view.gpu.memory * self.view.utilization - free_memory(self.view) * self._fraction
        return named("overhead", "B", maximum(unused + self._added(end), 0))

    def _budgets(self, end: End) -> dict[str, Bytes]:
        if (given := self.view.kv_cache_memory) is not None:
            return {stage.name: given for stage in self.view.stages}
        free, fraction, added = free_memory(self.view), self._fraction, self._added(end)
        return {name: _available_kv(free, fraction, size, added) for name, size in stage_weights(self.view).items()}

    def _pools(self, budgets: dict[str, Bytes]) -> tuple[Tokens, Count]:
        """The tokens that a rank holds, and the requests for which it has recurrent states."""
        caches = stage_caches(self.view)
        if has(self.view, "every stage pools all layers"):
            caches = dict.fromkeys(caches, layer_caches(self.view))
        stages = {name: self._stage_pools(held, budgets[name]) for name, held in caches.items()}
        if not (tokens := {name: pool for name, (pool, _) in stages.items() if pool is not None}):
            raise KvmathError(f"{self.view.model.name or 'this model'} has no KV cache for SGLang to size")
        return smallest_of("tokens_per_rank", "token", tokens), functools.reduce(
            minimum, (n for _, n in stages.values())
        )

    def _sized(self, end: End) -> Sizing:
        budgets = self._budgets(end)
        tokens, states = self._pools(budgets)
        spaces = {"in_tokens": Space(tokens / TOKEN, lambda length: length / TOKEN)}
        if span := Constant(max(self._spans), "token"):
            spaces["in_windows"] = Space(
                tokens / TOKEN * self.window_ratio, lambda length: minimum(length, span) / TOKEN
            )
        if recurrent := self.view.has(Recurrent):
            spaces["in_states"] = Space(states, lambda _: 1)
        pool = Pool(spaces, 0 if self.args.prefix_caching is False else self._page, checkpoints=recurrent)
        needed = np.maximum(self.args.max_model_len or plain(self.context), 2)
        suffices = (plain(tokens) >= needed) & (plain(states) >= 1)
        if self._has_window_pool:
            suffices &= plain(tokens) * self.window_ratio > span + self._page
        return Sizing(smallest_of("available_kv", "B", budgets), pool, suffices)

    @functools.cached_property
    def _spans(self) -> list[int]:
        return [plain(held.cache.window) or plain(held.cache.chunk) or 0 for held in layer_caches(self.view).caches]

    @property
    def _page(self) -> int:
        return 256 if self.view.has(CompressedAttention) else 64 if self.view.has_sparse_mla else 1

    @property
    def _has_window_pool(self) -> bool:
        one_pool = self.view.model.family.startswith("gemma3") and self.view.gpu.architecture == "hopper"
        return any(self._spans) and not (one_pool or all(self._spans))

    @property
    def window_ratio(self) -> float:
        """The rows that a sliding-window layer gets for each token, whatever its window."""
        if not self._has_window_pool:
            return 1
        return self.args.swa_full_tokens_ratio or (0.1 if self.view.has(CompressedAttention) else 0.8)

    @property
    def _request_limit(self) -> int:
        return self.args.max_num_seqs or request_limit(self.view.untraced()) or 0

    def _cells(self, held: LayerCaches) -> list[BytesPerToken]:
        """A layer that reads another's cache is given one all the same."""
        return [_cell(layers, row, self._rows_a_token(cache)) for layers, cache, row, _ in held.caches]

    def _stage_pools(self, held: LayerCaches, budget: Bytes) -> tuple[Tokens | None, Count]:
        view, release, cells = self.view, self.engine.release, self._cells(held)
        states: Bytes = NO_BYTES
        requests: Count = math.inf
        if for_media := kept_for_media(view.untraced(), release):
            budget = named("for_pools", "B", maximum(budget - Constant(for_media, "B"), 0))
        if view.has(CompressedAttention):
            for layers, state in held.states:
                # A compressor's buffer belongs to a page of the window pool; from v1.0, a long one to a request.
                ring = state.size * 2 if view.draft_tokens else state.size
                if release >= NEWEST and plain(state.size) > 2**18:
                    states += layers * ring * (self._request_limit + 1)
                else:
                    page = Constant(256 if release >= NEWEST else 128, "token")
                    cells.append(_cell(layers, ring / page, self.window_ratio))
        elif held.states:
            states, requests = state_pool(view, release, self.args, held, budget, self._request_limit)
        if not cells:
            return None, requests
        if self._unpriced:
            cells.append(Constant(-self._unpriced, "B/token"))
        cell = named("cell", "B/token", total(cells))
        return _tokens(budget, named("states", "B", states), cell, Constant(self._page, "token")), requests

    @functools.cached_property
    def _unpriced(self) -> float:
        """It takes a drafter's rows to be as wide as its target's. So many more bytes a token come out of the spare."""
        view = self.view.untraced()
        free = view.mtp and has(view, "MTP cache not priced")
        if not (free or view.drafter) or draft_method(view) == "dflash" or any(self._spans):
            return 0
        both, target = (layer_caches(one).caches for one in (view, view.replace(draft_tokens=0, draft_model=None)))
        layers, own = (
            sum(plain(held.layers) for held in one if held.cache.part == "attention") for one in (both, target)
        )
        cell, priced = (sum(plain(held.layers * held.row) for held in one) for one in (both, target))
        return float(cell - priced * (1 if free else layers / own)) if own else 0

    def _rows_a_token(self, cache: Cache) -> Count:
        if cache.ratio is not None:
            return 1 / cache.ratio
        return 1 if cache.window is None and cache.chunk is None else self.window_ratio

    @functools.cached_property
    def limits(self) -> BatchLimits:
        tokens = self.args.max_num_batched_tokens or self.engine.default_limits(self.view.untraced()).tokens
        held, states = map(plain, self._pools(self._budgets("likely")))
        limit = self._request_limit or np.clip(held * 512 // self._context_length, 2048, 4096)
        return BatchLimits(tokens, minimum(minimum(limit, held // 2), states))

    @property
    def settings(self) -> dict[str, Any]:
        chosen = self.view.deployment.sglang_flags is None and flags_of(self.view).given
        return super().settings | ({"sglang_flags": chosen} if chosen else {})

    def engine_notes(self) -> Iterator[str]:
        if needed := self.settings.get("sglang_flags"):
            flags = self.engine.flags(self.view, {"sglang_flags": needed})
            yield f"This takes {flags}, without which SGLang refuses this deployment."
        yield from super().engine_notes()

    @property
    def spare(self) -> Any:
        """What is left for CUDA graphs and activations."""
        free, given = free_memory(self.view), self.view.kv_cache_memory
        left = plain(free * (1 - self.mem_fraction_static) if given is None else free - self.weights - given)
        return left - self._unpriced * plain(self.tokens_per_rank) if self._unpriced else left

    @property
    def has_room(self) -> Any:
        return self.spare >= _LEAST_SPARE

    @property
    def is_safe(self) -> Any:
        return self.spare >= _SAFE_SPARE

    # The lines of its log

    @property
    def weights(self) -> Bytes:
        return super().weights + self._added("likely")

    @property
    def tokens_per_rank(self) -> Tokens:
        return self._pools(self._budgets("likely"))[0]

    @property
    def max_running_requests(self) -> Any:
        return self.limits.requests

    @property
    def longest_request(self) -> int:
        tokens = int(plain(self.tokens_per_rank))
        return min(tokens, self.view.model.max_context or tokens) if self.max_running_requests else 0


class SglangStartup(StartupLog):
    """What SGLang logs as it starts. All of it is for one DP rank."""

    __slots__ = ()

    weights = Measured("B", 'per GPU: "Load weight end", mem usage', explained=False)
    mem_fraction_static = Field[float]("of free memory, for the weights and the pools", kind=float)
    available_kv = Measured("B", "per GPU, for the pools")
    tokens_per_rank = Field[int]('"max_total_num_tokens"', kind=int, explained=True)
    max_running_requests = Field[int](kind=int)
    fits = Field[bool]("at the central estimate", kind=bool)
    verdict = Field[str]("yes, tight or no, across the range")
    longest_request = Field[int]("tokens: longer requests are rejected", kind=int)

    def _own_notes(self) -> Iterator[str]:
        view, startup = self._view, self._call.result
        context = view.args.max_model_len or view.model.max_context or 0
        if 0 < self.longest_request < min(context, view.model.max_context or context):
            yield f"SGLang starts with this short a pool, and rejects requests over {self.longest_request:,} tokens."
        if not startup.is_safe and self.tokens_per_rank:
            yield "Little is left outside the pools, so CUDA graphs or a long prefill may run out of memory."
        if startup.window_ratio < 1:
            yield f"Sliding-window layers get {startup.window_ratio:g} rows for each token; see swa_full_tokens_ratio."
        if view.kv_cache_memory is None and uses_aiter(view) and context > AITER_CONTEXT:
            yield "This takes AITER attention, with which SGLang scales the fraction by 0.85 beyond 8,192 tokens."
        if view.kv_cache_memory is None and vision_factor(view) is None and view.args.mem_fraction_static is None:
            yield "The default fraction falls with the size of the vision tower; this takes a usual one."


def sglang_startup(
    deployment: Deployment,
    *,
    context_length: int | str | None = None,
    mem_fraction_static: float | None = None,
    swa_full_tokens_ratio: float | None = None,
    max_running_requests: int | str | None = None,
    chunked_prefill_size: int | str | None = None,
    version: str | None = None,
) -> SglangStartup:
    """The weights and pool that SGLang will log: tokens = (fraction x free memory - weights) / bytes a token.

    The options are SGLang's flags, with its defaults. It `fits` if the pool holds one request of `context_length` or,
    with none given, if the server starts. Give `kv_cache_memory` to take the estimate of free memory out.

    >>> from kvmath import Deployment
    >>> sglang_startup(Deployment("llama-3.1-8b", "h100", kv_cache_memory="10 GiB")).tokens_per_rank
    81920
    """

    def each_rank(name: str, given: object) -> int | None:
        return None if given is None else max(whole(name, given) // attention_ranks(view_of(deployment)), 1)

    deployment = with_settings(
        deployment,
        max_model_len=None if context_length is None else whole("context_length", context_length),
        mem_fraction_static=mem_fraction_static,
        swa_full_tokens_ratio=swa_full_tokens_ratio,
        max_num_seqs=each_rank("max_running_requests", max_running_requests),
        max_num_batched_tokens=each_rank("chunked_prefill_size", chunked_prefill_size),
    )
    from . import Sglang

    return SglangStartup(engine := Sglang(version), engine.checked_view(engine.with_defaults(deployment)))
