"""Conversations drawn from a workload of agents, and their mean turn."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .._core.units import measured
from .histogram import drawn
from .recording import AgentTurns, Conversation
from .workloads import MOST_SUB_AGENTS, NINETIETH, Agent, Agents, Observed, Sessions

_MOST_TURNS = 5000  # of one agent; a longer draw is cut
# The mean turn is that of so many sessions over an hour, if an answer takes so many seconds.
_SAMPLED, _HOUR, _RESPONSE = 200, 3600, 10


def _turns(spec: Agents, agent: Agent, longest: int, random: np.random.Generator) -> AgentTurns:
    count = min(int(drawn(agent.turns, 1, random)[0]), _MOST_TURNS)
    first = min(drawn(agent.first_prompt, 1, random)[0], longest // 2)
    new = drawn(spec.new_tokens, count, random)
    outputs = np.minimum(drawn(spec.output_tokens, count, random), longest // 4)
    laps, grown = np.divmod(np.round(spec.kept * (np.cumsum(new) - new[0])), longest - outputs.max() - first)
    prompts = first + grown
    lost = (np.diff(laps, prepend=0) > 0) | (random.random(count) < spec.prefix_lost)
    reusable = np.where(lost, 0, np.maximum(prompts - new, 0))
    reusable[0] = min(math.floor(agent.cached * first), first - 1)
    median, p90 = agent.pause.magnitude, agent.pause_p90.magnitude
    pauses = random.lognormal(math.log(median), math.log(p90 / median) / NINETIETH, count)
    return AgentTurns(prompts, reusable, outputs, np.minimum(pauses, spec.pause_cap.magnitude))


def conversation(spec: Agents, longest: int, random: np.random.Generator) -> Conversation:
    main, groups = _turns(spec, spec.main, longest, random), dict[int, list[AgentTurns]]()
    if spec.sub_agents and random.random() < spec.with_sub_agents:
        count = min(int(drawn(spec.sub_agent_count, 1, random)[0]), MOST_SUB_AGENTS)
        for started in range(0, count, spec.at_once):
            group = groups.setdefault(int(random.integers(len(main.prompts))), [])
            group += [_turns(spec, spec.sub_agents, longest, random) for _ in range(min(spec.at_once, count - started))]
    return Conversation(main, groups)


def under_way(talk: Conversation, random: np.random.Generator) -> Conversation:
    """From a quarter to three quarters in, as AgentX starts its first conversations."""
    return talk.part(int(random.uniform(0.25, 0.75) * len(talk.main.prompts)))


@functools.lru_cache(maxsize=32)
def _mean_turn(spec: Agents) -> dict[str, Any]:
    """Of an hour's run, which reaches the end of few long conversations."""
    random, seen, in_series = np.random.default_rng(0), [], 0
    for _ in range(_SAMPLED):
        clock = 0.0
        while clock < _HOUR:
            talk = conversation(spec, spec.max_context, random)
            talk = talk if clock else under_way(talk, random)
            taken = talk.main.pauses + _RESPONSE
            for turn, group in talk.groups.items():
                taken[turn] += max((agent.pauses + _RESPONSE).sum() for agent in group)
            reached = talk.part(0, int(np.searchsorted(clock + np.cumsum(taken), _HOUR)) + 1)
            seen += [agent[:4] for agent in reached.agents]
            clock, in_series = clock + taken.sum(), in_series + reached.in_series
    prompts, reusable, outputs, pauses = np.concatenate(seen, axis=1)
    return {
        "context": round(reusable.mean()),
        "new_tokens": max(round((prompts - reusable).mean()), 1),
        "output_tokens": Observed(np.quantile(outputs, np.arange(0.001, 1, 0.002)).round().astype(int).tolist()),
        "pause": measured(round(float(pauses.mean()), 2), "s"),
        "in_parallel": round(float(len(prompts) / in_series), 2),
    }


def sessions_of(spec: Agents, count: int | str) -> Sessions:
    return Sessions(count=count, workload=spec, handling=spec.handling, **_mean_turn(spec))
