"""Sessions played through the simulator: each holds one conversation after another."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.errors import KvmathError
from .._core.progress import progress
from .agents import conversation, under_way
from .cluster import Cluster
from .histogram import drawn
from .playback import PAUSE_SIGMA, lengths_of
from .played import Played
from .prefix_cache import Segments
from .recording import AgentTurns, Conversation, Recording
from .simulator import Simulation
from .step_table import Requests
from .workloads import Sessions

MOST_SESSIONS = 20_000
_PRICED = 2000  # requests at a time
_ALIKE = 8  # turns that are drawn at a time for a session whose turns are all alike

# A process is a generator of waits. Each wait is given the action that resumes the process, and sees that it is called.
_Action = Callable[[float], None]
_Process = Iterator[Callable[[_Action], None]]


def _alike(load: Sessions, longest: int, random: np.random.Generator) -> Conversation:
    """Some turns of a session that has no workload, and so always the same context."""
    new, outputs = (drawn(lengths, _ALIKE, random) for lengths in (load.new_tokens, load.output_tokens))
    prompts = np.minimum(load.context + new, longest - 1)
    pauses = load.pause.magnitude * random.lognormal(-(PAUSE_SIGMA**2) / 2, PAUSE_SIGMA, _ALIKE)
    reusable = np.minimum(load.context, prompts - 1)
    return Conversation(AgentTurns(prompts, reusable, np.minimum(outputs, longest - prompts), pauses), {})


def _conversations(load: Sessions, longest: int, random: np.random.Generator) -> Iterator[Conversation]:
    """Without end. Recorded ones come round in a new order each time."""
    if isinstance(load.workload, Recording):
        talks = load.workload.conversations
        return (talks[n] for _ in itertools.count() for n in random.permutation(len(talks)))
    if load.workload:
        return (conversation(load.workload, random) for _ in itertools.count())
    return (_alike(load, longest, random) for _ in itertools.count())


class _Agent(NamedTuple):
    turns: AgentTurns
    session: int
    first: int  # the number of its first request
    key: int  # under which caches know its context
    warm: bool  # whether they hold what its first turn reuses


class _Player:
    def __init__(self, cluster: Cluster, sessions: Sessions, longest: int, router: str, seed: int) -> None:
        random, workload = np.random.default_rng(seed), sessions.workload
        self._source, self._endless, self._router = _conversations(sessions, longest, random), not workload, router
        grain = workload.block_tokens if isinstance(workload, Recording) else math.inf
        self.simulation = Simulation(cluster, cluster.tables(lengths_of(sessions)), grain)
        self._now = 0.0
        self._priced: deque[tuple[Conversation, int]] = deque()  # each with the number of its first request
        self._price([under_way(next(self._source), random) for _ in range(sessions.count)])
        for session, start in enumerate(random.uniform(0, sessions.pause.magnitude, sessions.count).tolist()):
            self.simulation.at(start, partial(self._resume, self._session(session, *self._priced.popleft())))

    def _price(self, talks: list[Conversation]) -> None:
        prompts, _, outputs = np.concatenate([agent[:3] for talk in talks for agent in talk.agents], axis=1)
        numbers = self.simulation.add(Requests.of(np.full(len(prompts), 1 / len(prompts)), prompts, outputs, 0))
        firsts = itertools.accumulate((talk.requests for talk in talks), initial=numbers[0])
        self._priced += zip(talks, firsts, strict=False)

    def _next_conversation(self) -> tuple[Conversation, int]:
        if not self._priced:
            talks, requests = [], 0
            while requests < _PRICED:
                talks.append(next(self._source))
                requests += talks[-1].requests
            self._price(talks)
        return self._priced.popleft()

    def _resume(self, process: _Process, now: float) -> None:
        self._now = now
        if wait := next(process, None):
            wait(partial(self._resume, process))

    def _session(self, session: int, talk: Conversation, first: int) -> _Process:
        for held in itertools.count():
            key, warm = (-1 - session, not held) if self._endless else (first, True)
            number, groups = first + len(talk.main.prompts), dict[int, list[_Agent]]()
            for turn, group in talk.groups.items():
                for turns in group:  # a recording says what they share; otherwise each finds its own part cached
                    shares = (key, False) if turns.segments else (number, True)
                    groups.setdefault(turn, []).append(_Agent(turns, session, number, *shares))
                    number += len(turns.prompts)
            yield from self._turns(_Agent(talk.main, session, first, key, warm), groups)
            talk, first = self._next_conversation()

    def _turns(self, agent: _Agent, groups: dict[int, list[_Agent]]) -> _Process:
        simulation, recorded, key = self.simulation, agent.turns.segments, agent.key
        reusable = agent.turns.reusable.tolist()
        for turn, (tokens, following) in enumerate(zip(reusable, [*reusable[1:], reusable[-1]], strict=True)):
            request = agent.first + turn
            key = key if tokens else request  # what it had cached is of no more use
            segments: Segments = [((agent.key, n), size) for n, size in recorded[turn]] if recorded else [(key, tokens)]
            rank = simulation.route(self._router, agent.session, request, segments)
            if agent.warm and tokens and not turn:
                ends = itertools.accumulate(size for _, size in segments)
                known = [segment for segment, end in zip(segments, ends, strict=True) if end <= tokens]
                for cache in rank.caches:
                    cache.store(known, 0)
            yield partial(simulation.send, request, segments, rank, self._now)
            for cache in () if recorded else rank.caches:
                cache.extend(key, tokens, following)
            pause = simulation.front_ends[request] + agent.turns.pauses[turn]
            yield partial(simulation.at, self._now + max(float(pause), 0))
            if turn in groups:
                yield partial(self._fork, groups[turn])

    def _fork(self, group: list[_Agent], resume: _Action) -> None:
        """Run sub-agents side by side, and resume after the last."""
        ended = itertools.count(1)

        def joined(agent: _Agent) -> _Process:
            yield from self._turns(agent, {})
            if next(ended) == len(group):
                resume(self._now)

        for agent in group:
            self._resume(joined(agent), self._now)


def play_sessions(
    cluster: Cluster, sessions: Sessions, longest: int, window: tuple[float, float], router: str, seed: int
) -> Played:
    """Sessions start with their contexts cached. The requests that end within the `window` are measured."""
    simulation, (start, end) = _Player(cluster, sessions, longest, router, seed).simulation, window
    for part in progress(range(1, 101), "Replaying"):
        simulation.run_until(end * part / 100)
    answered = np.flatnonzero(np.array(simulation.last_tokens) >= start)
    if not answered.size:
        raise KvmathError("duration: no request is answered in so short a time")
    return Played(simulation, answered, window)
