"""Whether a server starts, and with what pool.

The memory that is neither weights nor KV is an estimate with a range. A server that starts at the bad end of the range
gets the verdict `yes`, one that starts only nearer the good end `tight`, and any other `no`.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from .._core.dimensions import Bytes, Tokens
from .._core.search import largest
from .._core.terms import plain, word_where
from ..formulas.hierarchy.placement import placement_of
from ..formulas.memory import MemoryBudget, gpu_weights, if_known
from ..specs.view import EngineArgs, View
from .pool import Pool, UnpagedPool

if TYPE_CHECKING:
    from .engine import Engine

End = Literal["worst", "likely", "best"]  # of the range of the overhead
Role = Literal["prefill", "decode"]  # in a disaggregated pair

_FEWEST_SEQS, _FEWEST_TOKENS = 16, 256  # that a setting which was left out may come to
_GATHERED_TOKENS = 2**15  # in a step of a decode server's DP ranks together


class BatchLimits(NamedTuple):
    """The largest step that a DP rank schedules, and so reserves memory for."""

    tokens: int
    requests: Any


class Sizing(NamedTuple):
    """A start-up at one end of the range. `suffices` is whether the engine goes on with this pool."""

    available_kv: Bytes
    pool: Pool
    suffices: Any


class Startup(ABC):
    """A server that must take requests of `context` tokens, which may be an array. `view` has the engine's dtypes."""

    def __init__(
        self, engine: Engine, view: View, args: EngineArgs, context: Tokens, refusal: str | None = None
    ) -> None:
        self.engine, self.view, self.args, self.context, self.refusal = engine, view, args, context, refusal

    @property
    @abstractmethod
    def limits(self) -> BatchLimits:
        """Those in effect."""

    @abstractmethod
    def overhead_at(self, end: End) -> Bytes:
        """One GPU's memory that is neither the checkpoint's weights nor KV."""

    @abstractmethod
    def _sized(self, end: End) -> Sizing: ...

    @property
    def weights(self) -> Bytes:
        """On the fullest GPU, as the engine logs them."""
        return gpu_weights(self.view)

    @property
    def has_room(self) -> Any:
        """Whether the pool fits beside everything else. Only a given `kv_cache_memory` can fail to."""
        return np.logical_not(MemoryBudget(self.view, self.overhead_at("likely"), 1).overcommitted)

    @property
    def is_safe(self) -> Any:
        """Whether nothing but the size of the pool is in doubt."""
        return True

    @property
    def least_tokens(self) -> int:
        """That a step must have room for."""
        return 1

    @property
    def longest_request(self) -> int:
        """That its pool holds, whatever else may stop the server."""
        most = self.view.model.max_context or 2**40
        return largest(lambda length: self.at(length, max_model_len=length).likely.suffices, most)

    @property
    def tokens_per_rank(self) -> Tokens:
        """The size of its pool, as it is logged."""
        return self.likely.pool.requests(self.context) * self.context

    @property
    def late_failure(self) -> str | None:
        """Why a server whose pool holds a request stops all the same."""
        return None

    @functools.cached_property
    def likely(self) -> Sizing:
        return self._sized("likely")

    @functools.cached_property
    def worst(self) -> Sizing:
        return self._sized("worst")

    @functools.cached_property
    def best(self) -> Sizing:
        return self._sized("best")

    @property
    def available_kv(self) -> Bytes:
        return self.likely.available_kv

    @property
    def available_kv_low(self) -> Bytes:
        return self.worst.available_kv

    @property
    def available_kv_high(self) -> Bytes:
        return self.best.available_kv

    @property
    def too_long(self) -> Any:
        limit, length = self.view.model.max_context or math.inf, self.args.max_model_len
        return (plain(self.context) > (length or limit)) | ((length or 0) > limit)

    def _starts(self, sizing: Sizing) -> Any:
        return word_where(self.too_long | bool(self.refusal), False, sizing.suffices & self.has_room)

    @functools.cached_property
    def fits(self) -> Any:
        return self._starts(self.likely)

    @functools.cached_property
    def verdict(self) -> Any:
        surely = self._starts(self.worst) & self.fits & self.is_safe
        return word_where(surely, "yes", word_where(self._starts(self.best) | self.fits, "tight", "no"))

    def at(self, context: Tokens, **settings: Any) -> Self:
        """With the same flags but for these, and another longest request."""
        return type(self)(self.engine, self.view.untraced(), self.args._replace(**settings), context, self.refusal)

    def read(self, figure: Callable[[Startup], Any]) -> Any:
        """A figure of this start-up, at each context."""
        return figure(self)

    @property
    def settings(self) -> dict[str, Any]:
        """Those that were left out, and are not the engine's defaults."""
        given = self.view.args._asdict()
        return {name: value for name, value in self.args._asdict().items() if value != given[name]}

    def notes(self) -> Iterator[str]:
        if self.refusal:
            yield f"{self.engine.name} does not run this: {self.refusal}. The figures are for memory alone."
        elif self.args.max_model_len and np.any(plain(self.context) > self.args.max_model_len):
            yield f"A request is longer than the max_model_len of {self.args.max_model_len:,} tokens."
        if failure := self.late_failure:
            yield f"It sizes its pool and then stops: {failure}."
        yield from self.setting_notes()
        yield from self.engine_notes()

    def setting_notes(self) -> Iterator[str]:
        """Why it has its `settings`."""
        if smaller := {name: value for name, value in self.settings.items() if name in EngineArgs._fields}:
            yield f"This takes {self.engine.flags(self.view, smaller)}, as the default takes too much memory."

    def engine_notes(self) -> Iterator[str]:
        """Those that hold at any context."""
        yield from self.engine.notes()


class MemoryAlone(Startup):
    """For a TPU, PIM, an invented GPU or a whiteboard model; and to size what an engine refuses."""

    @functools.cached_property
    def limits(self) -> BatchLimits:
        usual = if_known(lambda: self.engine.default_limits(self.view.untraced())) or BatchLimits(8192, 2**20)
        return BatchLimits(self.args.max_num_batched_tokens or usual.tokens, self.args.max_num_seqs or usual.requests)

    @functools.cached_property
    def _under_engine(self) -> Startup:
        return self.engine.startup(self.view, self.args, self.context)

    def overhead_at(self, end: End) -> Any:
        return if_known(lambda: self._under_engine.overhead_at(end))

    def _sized(self, end: End) -> Sizing:
        overhead = self.overhead_at(end)
        budget = MemoryBudget(self.view, overhead, self.context)
        return Sizing(budget.kv_budget, UnpagedPool(self.view, overhead), plain(budget.per_rank) >= 1)


def start(engine: Engine, view: View, context: Tokens, role: Role | None = None, **settings: Any) -> Startup:
    """A setting that is left out is the default if the server starts with that, or else the nearest that does."""
    given, args = view.untraced(), view.args._replace(**settings)
    refusal = if_known(lambda: engine.refusal(engine.as_served(given))) if engine.applies_to(given) else None
    paged = engine.applies_to(given) and not refusal and not _beyond_the_host(given)
    served = engine.as_served(given) if paged else given
    if role == "decode" and served.shares_experts and args.max_num_batched_tokens is None:
        args = _without_prefill(engine, served, args)

    chosen = engine.startup(served, args, plain(context))
    if not paged or (fits := if_known(lambda: chosen.fits)) is None:  # the latter for a whiteboard's model
        chosen = MemoryAlone(engine, served, args, plain(context), refusal)
    elif not np.all(fits | chosen.too_long):
        chosen = _nearest(chosen)
    if view is given:
        return chosen
    return type(chosen)(engine, view if served is given else served.traced(), chosen.args, context, refusal)


def _beyond_the_host(view: View) -> bool:
    """Engines offload only to host memory, and a tier that is faster than the host's link is something else."""
    tier, link = placement_of(view).tier, view.gpu.spec.host_bandwidth
    return bool(tier and link and tier.spec.bandwidth_per_gpu > link)


def _without_prefill(engine: Engine, view: View, args: EngineArgs) -> EngineArgs:
    """A decode server's steps have no prompts. The default budget would only fill its memory with experts' buffers."""
    needed = max(_GATHERED_TOKENS // view.ranks, _FEWEST_TOKENS, (args.max_num_seqs or 1) * (1 + view.draft_tokens))
    tokens, usual = 1 << (needed - 1).bit_length(), if_known(lambda: engine.default_limits(view))
    return args._replace(max_num_batched_tokens=tokens) if usual and tokens < usual.tokens else args


def _nearest(default: Startup) -> Startup:
    """The first smaller batch that surely starts, else the first that probably does, else the default."""
    engine, view, context = default.engine, default.view, default.context
    smaller = [engine.startup(view, args, context) for args in _smaller_batches(default)]
    if not smaller or not np.any(smaller[-1].fits):
        return default
    surely = smaller[-1].verdict == "yes"
    choice, undecided = 0, smaller[-1].fits & np.logical_not(default.fits)
    for place, startup in enumerate(smaller, 1):
        if not np.any(undecided):
            break
        if np.any(startup.fits):
            starts = undecided & word_where(surely, startup.verdict == "yes", startup.fits)
            choice, undecided = word_where(starts, place, choice), undecided & np.logical_not(starts)
    every = [default, *smaller]
    return _PointByPoint(every, choice) if np.ptp(choice) else every[np.max(choice)]


def _smaller_batches(default: Startup) -> Iterator[EngineArgs]:
    """Halve the tokens of a step, the requests, or both, again and again."""
    args, (tokens, seqs) = default.args, default.engine.default_limits(default.view)
    least = max(_FEWEST_TOKENS, default.least_tokens, args.max_num_seqs or 1)
    budget = args.max_num_batched_tokens
    for halvings in range(1, 8):
        fewer_tokens = budget or max(tokens >> halvings, least)
        fewer_seqs = args.max_num_seqs or min(max(seqs >> halvings, _FEWEST_SEQS), seqs, fewer_tokens)
        both = args._replace(max_num_batched_tokens=fewer_tokens, max_num_seqs=fewer_seqs)
        each = both._replace(max_num_seqs=args.max_num_seqs), both._replace(max_num_batched_tokens=budget), both
        yield from (smaller for smaller in dict.fromkeys(each) if smaller != args)


class _PointByPoint(MemoryAlone):
    """An array of contexts, at which different settings were chosen. Its figures are to be had through `read`."""

    def __init__(self, startups: list[Startup], choice: Any) -> None:
        first = startups[0]
        super().__init__(first.engine, first.view, first.args, first.context)
        self._chosen = [(choice == place, startups[place]) for place in np.unique(choice)]

    def read(self, figure: Callable[[Startup], Any]) -> Any:
        (_, first), *others = self._chosen
        return functools.reduce(lambda rest, one: np.where(one[0], figure(one[1]), rest), others, figure(first))

    def notes(self) -> Iterator[str]:
        where, first = self._chosen[0]  # any length that does not start has the default, which comes first
        if first.args == self.args:
            yield from first.at(np.broadcast_to(plain(self.context), where.shape)[where]).notes()
        else:
            yield from first.engine_notes()
        yield "At some lengths this takes a smaller batch, as the default takes too much memory."
