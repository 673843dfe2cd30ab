"""Continuous batching, step by step: first come, first served, with chunked prefill. The pool says who may enter."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

import numpy as np

from .prefix_cache import PrefixCache
from .step_table import Requests, StepTable


class Jobs:
    """What each request asks of one kind of server, by its number."""

    def __init__(self, table: StepTable) -> None:
        self.table = table
        self.new: list[float] = []  # prompt tokens yet to be computed
        self.attention: list[float] = []  # seconds of prefill attention for each of those
        self.steps: list[float] = []  # of decoding, after the first token
        self.longer_context: list[float] = []  # seconds added to a decode step, beyond a request of the mean context
        self.pool_share: list[float] = []  # at its mean length, which it keeps from admission to its last token

    def add(self, requests: Requests) -> None:
        table, (_, new, cached, _, outputs) = self.table, requests.as_seen_by(self.table.server)
        contexts, known = new + cached + outputs / 2, table.server.fits is not None
        self.new += new.tolist()
        self.attention += (table.prefill_times(new, cached)[1] / new).tolist()
        self.steps += np.maximum(np.round((outputs - 1) / table.acceptance), np.minimum(outputs - 1, 1)).tolist()
        self.longer_context += table.longer_context(contexts).tolist()
        self.pool_share += (0 * new + (table.server.startup.likely.pool.share(contexts) if known else 0)).tolist()


class Rank:
    """The requests of one DP rank. `caches` are its GPUs' and its tier's, where prompts have prefixes."""

    __slots__ = (
        "admitted",
        "caches",
        "decoding",
        "handing_over",
        "link_free",
        "longer_context",
        "pool_used",
        "scheduler",
        "waiting",
    )
    scheduler: Scheduler

    def __init__(self, caches: list[PrefixCache]) -> None:
        self.waiting: deque[tuple[float, int]] = deque()  # when each came, and its number
        self.admitted: set[int] = set()
        self.decoding: list[tuple[float, int]] = []  # a heap of (its last step, request)
        self.pool_used = self.longer_context = self.link_free = 0.0
        self.handing_over = 0  # prefilled prompts that keep their room until a decode server has their KV
        self.caches = caches

    @property
    def requests(self) -> int:
        return len(self.waiting) + len(self.admitted)


class Surroundings(Protocol):
    """What a scheduler needs of the simulation around it."""

    def at(self, time: float, action: Callable[[float], None]) -> None: ...
    def fetch(self, rank: Rank, request: int, now: float) -> bool: ...
    def shared(self, rank: Rank, request: int) -> float: ...
    def finished(self, jobs: Jobs, rank: Rank, request: int, now: float) -> None: ...

    first_tokens: list[float]


class Scheduler:
    """Ranks that step together. A run of decode steps between two events is taken in one stride."""

    def __init__(self, jobs: Jobs, ranks: list[Rank], simulation: Surroundings) -> None:
        self._jobs, self._table, self._ranks, self._simulation = jobs, jobs.table, ranks, simulation
        self._decode, self._linear, self._unshared = jobs.table.lookups
        self._queries = jobs.table.server.queries / jobs.table.stages  # that each request adds to a micro-batch
        self._step = self._stride = self._began = self._duration = 0.0
        self._ends: float | None = None  # None while it is idle
        self._prefilled: list[tuple[Rank, int]] = []
        for rank in ranks:
            rank.scheduler = self

    def wake(self, now: float) -> None:
        """A request has come to the head of a queue, and the first step that is not yet chosen can take it."""
        if self._ends is None:
            self._began, self._duration, stride = now, 0, 0
        elif self._stride <= (stride := math.ceil((now - self._began) / (self._duration or 1) + self._table.lookahead)):
            return
        self._stride, self._ends = stride, self._began + stride * self._duration
        self._simulation.at(self._ends, self._next_stride)

    def _next_stride(self, now: float) -> None:
        if now != self._ends:  # that stride was cut short
            return
        self._step += self._stride
        self._settle(now)
        table, decode = self._table, self._decode
        chosen, to_finish, pending = now - table.lookahead * self._duration, math.inf, False
        slowest, all_unshared, prompt_tokens, decoding = decode[0], 0.0, 0.0, 0
        for rank in self._ranks:  # they share the experts' work, and wait for the slowest
            batch = len(rank.decoding)
            time, decoding = decode[batch] + rank.longer_context, decoding + batch
            if batch and rank.decoding[0][0] < to_finish:
                to_finish = rank.decoding[0][0]
            if rank.waiting:
                tokens, attention = self._fill(rank, table.budget - batch * self._queries, chosen, now)
                if tokens:
                    unshared = self._unshared[int(tokens)]
                    time += attention + unshared
                    all_unshared, prompt_tokens = all_unshared + unshared, prompt_tokens + tokens
                if rank.waiting and rank.waiting[0][0] > chosen:
                    pending = True
            if time > slowest:
                slowest = time

        if prompt_tokens:
            before, added = decoding * self._queries / table.lockstep, prompt_tokens / table.lockstep
            slowest += self._linear[round(before + added)] - self._linear[round(before)] - all_unshared / table.lockstep
        elif not decoding:  # nothing is under way, so whatever came since can start at once
            self._ends = None
            if pending:
                self.wake(now)
            return
        stride = 1 if prompt_tokens or pending else to_finish - self._step
        self._began, self._duration, self._stride, self._ends = now, slowest, stride, now + stride * slowest
        self._simulation.at(self._ends, self._next_stride)

    def _fill(self, rank: Rank, room: float, chosen: float, now: float) -> tuple[float, float]:
        """Spend each micro-batch's `room` on prompts. Gives the tokens and the attention of one that has any."""
        jobs, stages = self._jobs, self._table.stages
        tokens = attention = chunks = 0.0
        while rank.waiting and tokens < room * stages and rank.waiting[0][0] <= chosen:
            request = rank.waiting[0][1]
            if request not in rank.admitted:
                share = jobs.pool_share[request] - (self._simulation.shared(rank, request) if rank.caches else 0)
                full = len(rank.admitted) >= self._table.max_num_seqs or rank.pool_used + share > 1 + 1e-9
                if full and (rank.admitted or rank.handing_over):
                    break
                rank.admitted.add(request)
                rank.pool_used += share
                if not self._simulation.fetch(rank, request, now):
                    rank.waiting.popleft()  # until its KV has come from the tier, or from prefill
                    continue
            chunk = min(jobs.new[request], room * stages - tokens)
            tokens, attention = tokens + chunk, attention + chunk * jobs.attention[request]
            chunks += math.ceil(chunk / room)
            jobs.new[request] -= chunk
            if not jobs.new[request]:
                self._prefilled.append((rank, rank.waiting.popleft()[1]))
        filled = stages if chunks > stages else chunks or 1
        return tokens / filled, attention / filled

    def _settle(self, now: float) -> None:
        """Start decoding what the last step prefilled, and free what it finished."""
        jobs, step = self._jobs, self._step
        while self._prefilled:
            rank, request = self._prefilled.pop()
            self._simulation.first_tokens[request] = now
            heapq.heappush(rank.decoding, (step + jobs.steps[request], request))
            rank.longer_context += jobs.longer_context[request]
        for rank in self._ranks:
            while rank.decoding and rank.decoding[0][0] <= step:
                request = heapq.heappop(rank.decoding)[1]
                rank.admitted.remove(request)
                rank.longer_context -= jobs.longer_context[request]
                self._simulation.finished(jobs, rank, request, now)
