"""The memory lines of vLLM's start-up log."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.arguments import flag
from ..._core.dimensions import TOKEN, Bytes, Constant, Count, Tokens
from ..._core.errors import KvmathError
from ..._core.records import Field, Measured
from ..._core.search import largest
from ..._core.terms import add_up, ceil_div, floor_div, folded, formula, maximum, minimum, named, plain, smallest_of
from ...formulas.hierarchy.hisparse import history_bytes
from ...formulas.hierarchy.placement import placement_of
from ...formulas.memory import gpu_weights
from ...specs.deployment import Deployment, checked, with_settings
from ...specs.layers.recurrent import Recurrent
from ..log import StartupLog
from ..pool import Pool, Space
from ..startup import BatchLimits, End, Sizing, Startup
from .overhead import Profile
from .paging import Paging, host_pools, paging_of
from .support import least_batch, missing_backend

if TYPE_CHECKING:
    from . import Vllm


@formula
def _blocks(available_kv: Bytes, block_bytes: Bytes) -> Count:
    return floor_div(available_kv, block_bytes)


@formula
def _concurrency(blocks: Count, request_blocks: Count) -> Count:
    return blocks / request_blocks


@formula
def _tokens(blocks: Count, request_blocks: Count, max_model_len: Tokens) -> Tokens:
    return floor_div(blocks * max_model_len, request_blocks)


@formula
def _tokens_before_0_21(blocks: Count, groups: Count, block_tokens: Tokens, shards: Count) -> Tokens:
    return floor_div(blocks, groups) * block_tokens * shards


class PagedStartup(Startup):
    engine: Vllm

    @functools.cached_property
    def limits(self) -> BatchLimits:
        usual, (length, requests, tokens, *_) = self.engine.default_limits(self.view), self.args
        requests = requests or usual.requests
        tokens = tokens or max(min(usual.tokens, requests * (length or usual.tokens)), self.least_tokens)
        return BatchLimits(tokens, min(requests, tokens))

    @property
    def least_tokens(self) -> int:
        return least_batch(self.view.untraced(), self.engine.rules)

    @property
    def _length(self) -> Tokens:
        return Constant(self.args.max_model_len, "token") if self.args.max_model_len else self.context

    @functools.cached_property
    def profile(self) -> Profile:
        rules, all_to_all = self.engine.rules, self.engine.all_to_all(self.view)
        return Profile(self.view, rules, self.limits, self._length, self.args.enforce_eager, all_to_all)

    def overhead_at(self, end: End) -> Bytes:
        return self.profile.estimate if end == "likely" else self.profile.ends[end]

    @property
    def prefix_caching(self) -> bool:
        by_default = self.engine.rules.caches_hybrids_prefixes or not self.view.has(Recurrent)
        return by_default if self.args.prefix_caching is None else self.args.prefix_caching

    @property
    def paging(self) -> Paging:
        return paging_of(self.view, self.engine.rules, self.prefix_caching)

    def _prefilling(self, length: Tokens) -> Count:
        batches = plain(self.view.pp) + 1 if self.engine.rules.reserves_for_queued_batches else 1
        return self.paging.request_blocks(length, batches * self.limits.tokens)

    def _decoding(self, length: Tokens) -> Count:
        paging, placement = self.paging, placement_of(self.view)
        blocks = paging.request_blocks(length, 1 + self.view.draft_tokens)
        if placement.tier:  # a request that is shorter than its hot buffer stays whole
            return minimum(blocks, paging.groups * ceil_div(length, Constant(paging.block_tokens, "token")))
        return blocks

    def _prefill_reserve(self, length: Tokens) -> Count:
        return folded("prefill_reserve", "", self._prefilling(length) - self._decoding(length))

    def _budget(self, end: End) -> tuple[Bytes, Count]:
        """In bytes and in blocks."""
        budgets = placement_of(self.view).budgets(self.overhead_at(end) if self.view.kv_cache_memory is None else 0)
        sizes = zip(budgets.items(), self.paging.block_bytes, strict=True)
        blocks = {stage: _blocks(budget, size) for (stage, budget), size in sizes if plain(size)}
        return smallest_of("available_kv", "B", budgets), smallest_of("blocks", "", blocks)

    def _sized(self, end: End) -> Sizing:
        (available_kv, blocks), paging, tier = self._budget(end), self.paging, placement_of(self.view).tier
        spaces = {"in_blocks": Space(blocks, self._decoding, self._prefill_reserve)}
        # vLLM holds one block back. A given budget that a request fills exactly is tight: its line must ask for less.
        exact = end == "likely" and self.view.kv_cache_memory is not None and self.args.max_model_len is None
        suffices = plain(blocks) >= plain(self.request_blocks) + (not exact)
        if tier:
            spaces["in_tier"] = Space(tier.capacity_of(self.view), self._in_tier)
            suffices = suffices & (plain(self._host_limit(self._length)) >= 1)
        hit = int(paging.block_tokens * plain(paging.shards)) if self.prefix_caching else 0
        pool = Pool(spaces, hit, checkpoints=paging.checkpoints and not tier)
        runs = not missing_backend(self.view.untraced(), self.engine.rules)
        return Sizing(available_kv, pool, suffices & runs & (plain(blocks) >= self._blocks_for_states))

    def _in_tier(self, length: Tokens) -> Bytes:
        """What one more request on every rank takes of the tier."""
        pools = host_pools(self.view.untraced(), self.engine.rules)
        return named("in_tier", "B", pools * maximum(history_bytes(self.view, length), Constant(1, "B")))

    def _host_limit(self, length: Tokens) -> Count:
        """The requests whose history one of HiSparse's pools holds."""
        tier = placement_of(self.view).tier
        assert tier
        return named("host_limit", "", tier.capacity_of(self.view) / self._in_tier(length))

    @property
    def _blocks_for_states(self) -> int:
        checked = self.view.has(Recurrent) and self.engine.rules.needs_a_block_for_each_request
        return self.limits.requests if checked and not self.args.enforce_eager else 0

    @property
    def late_failure(self) -> str | None:
        if not np.any(holds := self._holds_one):
            return None
        if (blocks := int(np.min(np.where(holds, plain(self.blocks), np.inf)))) < (seqs := self._blocks_for_states):
            return f"a hybrid needs a block for each of its {seqs:,} max_num_seqs, and the pool has {blocks:,}"
        return missing_backend(self.view.untraced(), self.engine.rules)

    @property
    def has_room(self) -> Any:
        if self.view.kv_cache_memory is None:
            return self.engine.rules.default_utilization == 1 or self.view.utilization < 1
        return super().has_room

    @property
    def is_safe(self) -> Any:
        """Before v0.34, vLLM stops if less than the utilisation is free once the context and communicators exist."""
        view, roomy = self.view, np.logical_not(self.crowds_system)
        if view.kv_cache_memory is not None or self.engine.rules.default_utilization == 1:
            return roomy
        return roomy & (plain(view.gpu.memory) * (1 - view.utilization) >= plain(self.profile.before_baseline))

    @property
    def crowds_system(self) -> Any:
        """Whether it asks for memory that the CPU shares, and that may not be free."""
        view, gpu = self.view, self.view.gpu
        if gpu.system_memory is None:
            return False
        if view.kv_cache_memory is not None:
            asked = plain(gpu_weights(view)) + plain(self.profile.estimate) + plain(view.kv_cache_memory)
            return asked > plain(gpu.memory - gpu.system_memory)
        sized_to_what_is_free = self.engine.rules.default_utilization == 1
        return not sized_to_what_is_free and view.utilization > self.engine.largest_share(view)

    def engine_notes(self) -> Iterator[str]:
        if np.any(self.crowds_system):
            yield (
                "The CPU shares this memory, and so much of it may not be free: keep --gpu-memory-utilization at "
                f"{self.engine.largest_share(self.view):g} or less, with no larger fixed pool."
            )
        yield from super().engine_notes()

    # The lines of its log

    @property
    def weights(self) -> Bytes:
        return gpu_weights(self.view) + self._loaded_beside

    @property
    def overhead(self) -> Bytes:
        return self.profile.estimate - self._loaded_beside if plain(self._loaded_beside) else self.profile.estimate

    @property
    def _loaded_beside(self) -> Bytes:
        """The part of the overhead that vLLM logs with the weights."""
        return add_up("loaded", "B", {"repacking": self.profile.repacking, "workspace": self.profile.reserved_on_load})

    @functools.cached_property
    def blocks(self) -> Count:
        return self._budget("likely")[1]

    @property
    def block_tokens(self) -> int:
        return self.paging.block_tokens

    @functools.cached_property
    def request_blocks(self) -> Count:
        return self._prefilling(self._length)

    @property
    def concurrency_per_rank(self) -> Count:
        on_gpu = _concurrency(self.blocks, self.request_blocks)
        return minimum(on_gpu, self._host_limit(self._length)) if placement_of(self.view).tier else on_gpu

    @property
    def tokens_per_rank(self) -> Tokens:
        paging, length = self.paging, self._length
        if self.engine.rules.token_line_follows_concurrency:
            tokens = _tokens(self.blocks, self.request_blocks, length)
        else:
            tokens = _tokens_before_0_21(self.blocks, paging.groups, paging.block_tokens * TOKEN, paging.shards)
        return (
            minimum(tokens, floor_div(self._host_limit(length) * length, 1)) if placement_of(self.view).tier else tokens
        )

    @property
    def _holds_one(self) -> Any:
        return (plain(self.blocks) > plain(self.request_blocks)) & (plain(self.concurrency_per_rank) >= 1)

    @property
    def longest_request(self) -> int:
        """That the pool holds, whatever else may stop the server."""
        return largest(
            lambda length: self.at(length, max_model_len=length)._holds_one, self.view.model.max_context or 2**40
        )


class VllmStartup(StartupLog):
    """What vLLM logs as it starts. All of it is for one DP rank."""

    __slots__ = ()

    weights = Measured("B", 'per GPU: "Model loading took"', explained=False)
    overhead = Measured("B", "per GPU, an estimate")
    available_kv = Measured("B", 'per GPU: "Available KV cache memory"')
    blocks = Field[int]("in the pool", kind=int, explained=True)
    block_tokens = Field[int]("in a block", kind=int)
    request_blocks = Field[int]("reserved by a request of max_model_len", kind=int)
    tokens_per_rank = Field[int]('"GPU KV cache size"', kind=int, explained=True)
    concurrency_per_rank = Field[float]('"Maximum concurrency"', kind=float, explained=True)
    fits = Field[bool]("at the central estimate", kind=bool)
    verdict = Field[str]("yes, tight or no, across the range")
    longest_request = Field[int]("tokens: the largest max_model_len that fits", kind=int)

    def _remark(self, field: Field[Any]) -> str:
        startup = self._call.result
        if field.name == "available_kv" and startup.engine.rules.minor >= 34 and self._view.kv_cache_memory is None:
            return 'per GPU: the final pool, less than the logged "Available KV cache memory"'
        if field.name == "tokens_per_rank" and startup.paging.groups > 1:
            return f"{field.remark}, which moves with max_model_len and the batch"
        return field.remark

    def _own_notes(self) -> Iterator[str]:
        view, rules, pool = self._view, self._call.specs["engine"].rules, self._call.result.paging
        if view.kv_cache_memory is None and view.utilization != rules.default_utilization:
            yield (
                f"This takes --gpu-memory-utilization {view.utilization:g}; "
                f"this release defaults to {rules.default_utilization:g}."
            )
        if not (self._call.result.is_safe or self._call.result.crowds_system):
            yield (
                "This release stops unless the whole utilisation is free beside the CUDA context and communicators, "
                f"which take about {self._call.result.profile.before_baseline / 2**30:g} GiB."
            )
        if pool.padding_layers:
            yield f"Unlike layers form {pool.groups} groups, padded with {pool.padding_layers} layers' worth of cache."
        if view.has(Recurrent) and self._call.result.prefix_caching and not rules.aligns_mamba_states:
            yield (
                "This takes --enable-prefix-caching --mamba-cache-mode align. Releases to v0.23 leave caching off for "
                "hybrids, and once it is on give Mamba2 the `all` mode, which holds far fewer requests."
            )
        unlogged = {
            "PCP": view.pcp > 1,
            "HiSparse": view.placement is not None,
            "the memory budget from 0.34 on": rules.minor >= 34 and view.kv_cache_memory is None,
        }
        if any(unlogged.values()):
            yield f"Read from vLLM's source and not checked against a log: {', '.join(filter(unlogged.get, unlogged))}."


def vllm_startup(
    deployment: Deployment,
    *,
    max_model_len: int | str | None = None,
    version: str | None = None,
    max_num_batched_tokens: int | str | None = None,
    max_num_seqs: int | None = None,
    enforce_eager: bool = False,
    prefix_caching: bool | None = None,
    all2all_backend: str | None = None,
) -> VllmStartup:
    """The weights, KV memory, tokens and concurrency that vLLM will log, with its paging, padding and reserves.

    The settings are short for the deployment's, and those left out keep vLLM's defaults. But `prefix_caching` is taken
    to be on, although vLLM leaves it off for hybrids up to v0.23.
    `version` defaults to the newest known, so pin it in CI. A layout that vLLM does not run is refused. The KV memory
    rests on an estimate of overhead, so it has a range, and `verdict` is `tight` where the ends disagree. Give
    `kv_cache_memory` from a log to take the estimate out. `all2all_backend` is vLLM's flag, for DP ranks with EP.

    >>> from kvmath import Deployment
    >>> llama = Deployment("llama-3.1-8b", "h100", kv_cache_memory="10 GiB")
    >>> vllm_startup(llama, max_model_len="8K", version="0.33").tokens_per_rank
    81920
    """
    deployment = with_settings(
        deployment,
        max_model_len=checked(deployment).max_model_len or deployment.model.max_context
        if max_model_len is None
        else max_model_len,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        enforce_eager=flag("enforce_eager", enforce_eager) or None,
        prefix_caching=deployment.prefix_caching is not False if prefix_caching is None else prefix_caching,
    )
    if deployment.max_model_len is None:
        raise KvmathError("max_model_len: is required, since the model has no max_context")
    from . import Vllm

    return VllmStartup(engine := Vllm(version, all2all_backend), engine.checked_view(deployment))
