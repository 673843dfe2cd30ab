"""Recorded requests: their arrivals, their lengths and what a prefix cache would have kept of them."""

from __future__ import annotations

import functools
from bisect import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.arguments import Counts, Measure, counts, single
from .._core.errors import KvmathError
from .._core.tables import Table, Tabular
from .._core.units import measured
from . import lru
from .agents import sessions_of
from .recording import AgentTurns, Conversation, Reals, Recording
from .workloads import HANDLING, Sessions, Traffic

_BURST_WINDOW = 10  # seconds
_BURSTY = 2  # variance over mean of the arrivals in a window; Poisson's is 1


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Tabular):
    """Requests in order of arrival, from `load_trace`. `arrivals` are seconds from the first."""

    name: str
    arrivals: Reals
    input_tokens: lru.Integers
    output_tokens: lru.Integers
    notes: tuple[str, ...] = ()
    _blocks: lru.Blocks | None = None
    # Three rows: seconds since the agent's last answer (NaN if unknown), the session, and its agent (0 is the main).
    _callers: Reals | None = None

    def __len__(self) -> int:
        return len(self.arrivals)

    def traffic(self) -> Traffic:
        """The trace as steady traffic at its mean rate, marked `"bursty"` if it is far from steady.

        `prefix_hit` is that of a cache with no limit. `forecast` and `replay` take the trace itself too, and then
        grant only what the servers' cache would hold.
        """
        if not self.arrivals[-1]:
            raise KvmathError(f"{self.name}: has no rate, as all its requests arrive at one time; replay it instead")
        return Traffic(
            rate=measured((len(self) - 1) / float(self.arrivals[-1]), "1/s"),
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            prefix_hit=reused(self).sum() / self.input_tokens.sum(),
            arrivals="bursty" if self._bursty() else "poisson",
        )

    def sessions(self, *, count: int | str, max_pause: Measure | None = None) -> Sessions:
        """`count` sessions that hold the recorded conversations, one after another. A forecast takes their mean turn.

        A few long breaks can make most of the mean pause. `max_pause` cuts them short, as load generators do.
        """
        if self._blocks is None or self._callers is None or np.isnan(self._callers[0]).all():
            raise KvmathError(f"{self.name}: does not record sessions, with their prefixes and pauses")
        longest = np.inf if max_pause is None else single("max_pause", max_pause, "s", zero=True)
        pauses = np.minimum(self._callers[0], longest)
        conversations = self._conversations(np.nan_to_num(pauses, nan=np.nanmean(pauses)))
        recording = Recording(
            self.name, conversations, int((self.input_tokens + self.output_tokens).max()), self._blocks.size
        )
        return sessions_of(recording, count, HANDLING)

    def _conversations(self, pauses: Reals) -> list[Conversation]:
        """A sub-agent starts after the last turn that its main agent had sent."""
        assert self._callers is not None
        sessions: dict[float, dict[float, list[int]]] = {}
        for request, (session, agent) in enumerate(self._callers[1:].T.tolist()):
            sessions.setdefault(session, {}).setdefault(agent, []).append(request)
        columns = np.array([self.input_tokens, reused(self), self.output_tokens], float)

        def turns(own: list[int]) -> AgentTurns:
            prompts, reusable, outputs = columns[:, own]
            return AgentTurns(prompts, reusable, outputs, np.roll(pauses[own], -1), [self._segments(n) for n in own])

        conversations = []
        for agents in sessions.values():
            main, groups = agents.pop(min(agents)), dict[int, list[AgentTurns]]()
            for own in agents.values():
                groups.setdefault(max(bisect(main, own[0]) - 1, 0), []).append(turns(own))
            conversations.append(Conversation(turns(main), groups))
        return conversations

    def hit_rate(self, *, tokens: Counts) -> Any:
        """The share of all prompt tokens found in an LRU prefix cache of `tokens`: a float, or an array for an array.

        It is exact for one cache that starts cold and sees every request. A partial block takes a whole slot, and
        outputs are not cached.
        """
        if self._blocks is None:
            raise KvmathError(f"{self.name}: has no hash_ids, so it does not say which prompts share a prefix")
        hits = np.append(0, np.cumsum(self._reuse.tokens))
        held = np.searchsorted(self._reuse.capacity, counts("tokens", tokens, least=0), side="right")
        rate = hits[held] / self.input_tokens.sum()
        return rate if rate.ndim else float(rate)

    @functools.cached_property
    def _reuse(self) -> lru.Reuse:
        no_blocks = lru.Blocks(1, np.zeros(len(self), np.int64), np.zeros(0, np.int64))
        return lru.reuse(self._blocks or no_blocks, self.input_tokens)

    @property
    def _block_tokens(self) -> int | None:
        return self._blocks.size if self._blocks else None

    @functools.cached_property
    def _stretches(self) -> lru.Stretches:
        assert self._blocks
        return lru.stretches(self._blocks, self.input_tokens)

    def _segments(self, request: int) -> list[tuple[int, float]]:
        """A prompt as a prefix cache takes it."""
        starts, ids, tokens = self._stretches
        own = slice(starts[request], starts[request + 1])
        return list(zip(ids[own].tolist(), tokens[own].tolist(), strict=True))

    def _bursty(self) -> bool:
        """Whether arrivals in a window vary more than Poisson's would, beyond the chance of a short trace."""
        windows = int(np.clip(self.arrivals[-1] / _BURST_WINDOW, 10, 10**6))
        arrived = np.histogram(self.arrivals, windows)[0]
        return bool(arrived.var() / arrived.mean() > max(_BURSTY, 1 + 4 * np.sqrt(2 / windows)))

    def _tables(self) -> list[Table]:
        sides = {"input": self.input_tokens, "output": self.output_tokens}
        rows = [(side, *np.round([n.mean(), *np.percentile(n, [50, 90, 99]), n.max()])) for side, n in sides.items()]
        title = f"{self.name}: {len(self):,} requests in {measured(float(self.arrivals[-1]), 's')}"
        return [Table(title, rows, ("tokens", "mean", "median", "p90", "p99", "longest"), self.notes)]


def reused(trace: Trace) -> lru.Integers:
    """Each request's prompt tokens that an earlier one had: none, if the trace does not say."""
    return np.bincount(trace._reuse.request, trace._reuse.tokens, len(trace)).astype(np.int64)
