"""The KV memory of one DP rank, as its engine pages it.

    requests = floor((blocks - prefill_reserve) / blocks of one request)

An engine may have several spaces that a request takes from, such as a pool of tokens and one of recurrent states. The
tightest decides.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.dimensions import Bytes, Count, Tokens
from .._core.terms import floor_div, formula, maximum, named, plain, smallest_of
from ..formulas.memory import MemoryBudget
from ..specs.view import View

_LONG = 2**22  # tokens, beyond every window


@formula
def _requests_held(size: Count, prefill_reserve: Count, per_request: Count) -> Count:
    return floor_div(maximum(size - prefill_reserve, 0), per_request)


class Space(NamedTuple):
    """`per_request` is what a decoding request of a length takes. One that prefills takes `prefill_reserve` more."""

    size: Count
    per_request: Callable[[Tokens], Count]
    prefill_reserve: Callable[[Tokens], Count] = lambda _: 0

    def requests(self, length: Tokens) -> Count:
        return _requests_held(self.size, self.prefill_reserve(length), self.per_request(length))


class Pool:
    """A cached prefix is found in whole blocks of `block_tokens`, and never if that is 0.

    With `checkpoints`, a prefix is of use only up to a place where its windows or recurrent states were kept.
    """

    def __init__(self, spaces: Mapping[str, Space], block_tokens: int = 1, *, checkpoints: bool = False) -> None:
        self._spaces, self.block_tokens, self.checkpoints = spaces, block_tokens, checkpoints

    def requests(self, length: Tokens) -> Count:
        """How many of this length it holds at once."""
        return smallest_of("held_per_rank", "", {name: space.requests(length) for name, space in self._spaces.items()})

    def share(self, length: Any) -> Any:
        """The part of it that one request takes."""
        spaces = self._spaces.values()
        shares = (
            plain(s.per_request(length)) / np.maximum(plain(s.size - s.prefill_reserve(length)), 1) for s in spaces
        )
        return functools.reduce(np.maximum, shares)

    def tier_binds(self, length: Tokens) -> Any:
        return "in_tier" in self._spaces and plain(self.requests(length)) < plain(self._on_gpus(length))

    def smallest_tier(self, length: Tokens) -> Bytes | None:
        """That holds as many requests as the GPUs do."""
        tier = self._spaces.get("in_tier")
        return named("smallest_pool", "B", self._on_gpus(length) * tier.per_request(length)) if tier else None

    def _on_gpus(self, length: Tokens) -> Count:
        return named("on_gpus", "", self._spaces["in_blocks"].requests(length))

    @functools.cached_property
    def token_share(self) -> float:
        """The part that each token of a prefix takes, which is what requests can share."""
        first = next(iter(self._spaces.values()))
        return float(plain(first.per_request(2 * _LONG) - first.per_request(_LONG)) / _LONG / max(plain(first.size), 1))

    def hit(self, tokens: Any) -> Any:
        """How much of a cached prefix of this length is found."""
        return tokens // self.block_tokens * self.block_tokens if self.block_tokens else 0 * tokens


class UnpagedPool(Pool):
    """Where no engine applies, requests take exactly their size."""

    def __init__(self, view: View, overhead: Bytes | None) -> None:
        super().__init__({}, int(view.args.prefix_caching is not False))
        self._filled = functools.partial(MemoryBudget, view, overhead)

    def requests(self, length: Tokens) -> Count:
        return self._filled(length).per_rank

    def share(self, length: Any) -> Any:
        """No finer than the count, which a tier or PIM stacks may set."""
        filled = self._filled(length)
        held = plain(filled.per_rank)
        return 1 / np.clip(plain(filled.kv_budget) / plain(filled.per_request), np.maximum(held, 0.5), held + 0.999)

    def tier_binds(self, length: Tokens) -> Any:
        return self._filled(length).tier_binds

    def smallest_tier(self, length: Tokens) -> Bytes | None:
        return self._filled(length).smallest_pool

    @functools.cached_property
    def token_share(self) -> float:
        short, long = self._filled(_LONG), self._filled(2 * _LONG)
        return float(plain(long.per_request - short.per_request) / _LONG / max(plain(long.kv_budget), 1))
