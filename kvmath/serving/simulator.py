"""Requests played one by one through a cluster's routers, schedulers, prefix caches and links."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable

import numpy as np

from .cluster import Cluster
from .prefix_cache import PrefixCache, Segments
from .scheduler import Jobs, Rank, Scheduler
from .step_table import Requests, StepTable

ROUTERS = ("sticky", "prefix-aware", "least-loaded", "round-robin")
_COMPARED = 16  # ranks, by load; more would choose little better


class Simulation:
    """Requests are known by their numbers. With a `grain`, their prompts have prefixes: see `PrefixCache`.

    In a pair, as with vLLM's NIXL connector, decode fetches a prompt's KV only once it has admitted the request. Until
    that copy ends, the prompt keeps its room on the prefill side.
    """

    def __init__(self, cluster: Cluster, tables: list[StepTable], grain: float | None = None) -> None:
        self._cluster, self._jobs = cluster, [Jobs(table) for table in tables]
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._on_answer: dict[int, Callable[[float], None]] = {}

        length = round(tables[0].context)
        self.ranks = [Rank(cluster.caches(length, grain) if grain else []) for _ in range(tables[0].ranks)]
        self._decode_ranks = [Rank([]) for _ in range(tables[-1].ranks)] if cluster.disaggregated else []
        for jobs, ranks in zip(self._jobs, (self.ranks, self._decode_ranks), strict=False):
            for first in range(0, len(ranks), jobs.table.lockstep):
                Scheduler(jobs, ranks[first : first + jobs.table.lockstep], self)
        self._turns, self._decode_turns = itertools.cycle(self.ranks), itertools.cycle(self._decode_ranks)
        self._transfers, self._sources = itertools.count(), dict[int, Rank]()
        self._restore_time = functools.cache(lambda tokens: float(cluster.restores(np.array(tokens)).times))

        self._segments: dict[int, Segments] = {}
        self._transfer_times: list[list[float]] = []
        self._channels_free: list[float] = []
        self.prompts, self.outputs, self.cached, self.front_ends = (np.zeros(0) for _ in range(4))
        self.arrivals: list[float] = []
        self.first_tokens: list[float] = []
        self.last_tokens: list[float] = []

    def add(self, requests: Requests) -> range:
        """Price requests that may be sent later. Gives their numbers."""
        numbers = range(len(self.prompts), len(self.prompts) + len(requests.new))
        for jobs in self._jobs:
            jobs.add(requests)
        columns = (
            requests.prompts,
            requests.outputs,
            requests.cached,
            self._jobs[0].table.front_end(requests.new, requests.cached, as_played=True),
        )
        before = self.prompts, self.outputs, self.cached, self.front_ends
        self.prompts, self.outputs, self.cached, self.front_ends = map(np.append, before, columns)
        if self._cluster.disaggregated:
            times, occupied, channels = self._cluster.transfers(requests.prompts)
            self._transfer_times += np.column_stack([times, occupied]).tolist()
            self._channels_free = self._channels_free or [0.0] * channels
        for times_of in self.arrivals, self.first_tokens, self.last_tokens:
            times_of.extend([math.nan] * len(numbers))
        return numbers

    def at(self, time: float, action: Callable[[float], None]) -> None:
        """Call `action(time)` then."""
        heapq.heappush(self._events, (time, next(self._order), action))

    def run_until(self, end: float) -> None:
        events = self._events
        while events and events[0][0] < end:
            time, _, action = heapq.heappop(events)
            action(time)

    def send(
        self,
        request: int,
        segments: Segments | None,
        rank: Rank,
        now: float,
        on_answer: Callable[[float], None] | None = None,
    ) -> None:
        self.arrivals[request] = now
        if on_answer:
            self._on_answer[request] = on_answer
        if segments is not None:
            self._segments[request] = segments
        self._enqueue(request, rank, now)

    def route(self, router: str, session: int | None, request: int, segments: Segments | None) -> Rank:
        """A request with no session sticks to its prefix, and one with no prefix either goes by load."""
        if router == "round-robin" or len(self.ranks) == 1:
            return next(self._turns)
        if router == "sticky" and session is not None:
            return self.ranks[session % len(self.ranks)]
        if router != "least-loaded" and segments is not None:
            return self._by_prefix(request, segments)
        in_turn = (self.ranks[(request + n) % len(self.ranks)] for n in range(min(len(self.ranks), _COMPARED)))
        return min(in_turn, key=lambda rank: rank.requests)

    def _by_prefix(self, request: int, segments: Segments) -> Rank:
        """By llm-d's scores: 3 for the share of the prompt cached, 2 for a short queue, and 2 for few requests."""
        scores = (
            np.array([3 * max(c.find(segments) for c in rank.caches) for rank in self.ranks]) / self.prompts[request]
        )
        for loads in np.array([(len(rank.waiting), rank.requests) for rank in self.ranks]).T:
            scores += 2 * (loads.max() - loads) / max(loads.max(), 1)
        return self.ranks[(int(np.roll(scores, -request).argmax()) + request) % len(self.ranks)]  # ties go in turn

    def _enqueue(self, request: int, rank: Rank, now: float) -> None:
        rank.waiting.append((now, request))
        if len(rank.waiting) == 1:
            rank.scheduler.wake(now)

    def shared(self, rank: Rank, request: int) -> float:
        return rank.caches[0].shared(self._segments[request])

    def fetch(self, rank: Rank, request: int, now: float) -> bool:
        """Get what an admitted request need not compute. False if that takes a copy, after which it is queued again."""
        if rank.caches:
            return self._find_prefix(rank, request, now)
        if request not in self._sources:
            return True
        (time, occupied), channel = self._transfer_times[request], next(self._transfers) % len(self._channels_free)
        begins = max(self._channels_free[channel], now)
        self._channels_free[channel] = begins + occupied
        self.at(begins + time, functools.partial(self._copied, request, rank))
        return False

    def _find_prefix(self, rank: Rank, request: int, now: float) -> bool:
        segments, jobs, prompt = self._segments[request], self._jobs[0], float(self.prompts[request])
        hits = [min(self._cluster.pool.hit(cache.find(segments)), prompt - 1) for cache in rank.caches]
        rank.caches[0].acquire(segments)
        rank.caches[0].evict(rank.pool_used)
        self.cached[request] = cached = max(hits)
        attention, self.front_ends[request] = jobs.table.prompt_times(prompt - cached, cached).tolist()
        jobs.new[request], jobs.attention[request] = prompt - cached, attention / (prompt - cached)
        if cached > hits[0]:
            rank.link_free = max(rank.link_free, now) + self._restore_time(cached - hits[0])
            self.at(rank.link_free, functools.partial(self._copied, request, rank))
        return cached == hits[0]

    def _copied(self, request: int, rank: Rank, now: float) -> None:
        rank.waiting.appendleft((now, request))
        rank.scheduler.wake(now)
        if source := self._sources.pop(request, None):
            source.handing_over -= 1
            self._free(self._jobs[0], source, request)
            if source.waiting:
                source.scheduler.wake(now)

    def finished(self, jobs: Jobs, rank: Rank, request: int, now: float) -> None:
        if jobs is not self._jobs[-1]:
            self._sources[request] = rank
            rank.handing_over += 1
            self._enqueue(request, next(self._decode_turns), now)
            return
        self._free(jobs, rank, request)
        self.last_tokens[request] = now
        if on_answer := self._on_answer.pop(request, None):
            on_answer(now)

    def _free(self, jobs: Jobs, rank: Rank, request: int) -> None:
        rank.pool_used -= jobs.pool_share[request]
        if rank.caches:
            self._cache(rank.caches, rank, request)

    def _cache(self, caches: list[PrefixCache], rank: Rank, request: int) -> None:
        """The request's whole share has been freed, but other requests may still use its prefix."""
        segments, (on_gpus, *tiers) = self._segments.pop(request), caches
        known = sum(tokens for _, tokens in segments)
        others = self.prompts[request] - known + (0 if self._cluster.disaggregated else self.outputs[request])
        rank.pool_used += known * on_gpus.token_share - on_gpus.release(segments, others)
        on_gpus.evict(rank.pool_used)
        for tier in tiers:
            tier.store(segments, others)
