"""Conversations drawn from a workload of agents, and their mean turn."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .._core.arguments import Measure, naming
from .._core.units import measured
from .histogram import drawn
from .recording import AgentTurns, Conversation, Recording
from .workloads import MOST_SUB_AGENTS, NINETIETH, Agent, Agents, Observed, Sessions

_MOST_TURNS = 5000  # of one agent; a longer draw is cut
# The mean turn is that of so many sessions over an hour, if an answer takes so many seconds.
_SAMPLED, _HOUR, _RESPONSE = 200, 3600, 10


def _turns(spec: Agents, agent: Agent, random: np.random.Generator) -> AgentTurns:
    longest, count = spec.max_context, min(int(drawn(agent.turns, 1, random)[0]), _MOST_TURNS)
    first = min(drawn(agent.first_prompt, 1, random)[0], spec.longest_first_prompt)
    new = drawn(spec.new_tokens, count, random)
    outputs = np.minimum(drawn(spec.output_tokens, count, random), longest - first - 1)
    laps, grown = np.divmod(np.round(spec.kept * (np.cumsum(new) - new[0])), longest - outputs.max() - first)
    prompts = first + grown
    lost = (np.diff(laps, prepend=0) > 0) | (random.random(count) < spec.prefix_lost)
    reusable = np.where(lost, 0, np.maximum(prompts - new, 0))
    reusable[0] = min(math.floor(agent.cached * first), first - 1)
    median, p90 = agent.pause.magnitude, agent.pause_p90.magnitude
    pauses = median * random.lognormal(0, math.log(p90 / median) / NINETIETH if median else 0, count)
    return AgentTurns(prompts, reusable, outputs, np.minimum(pauses, spec.pause_cap.magnitude))


def conversation(spec: Agents, random: np.random.Generator) -> Conversation:
    main, groups = _turns(spec, spec.main, random), dict[int, list[AgentTurns]]()
    if spec.sub_agents and random.random() < spec.with_sub_agents:
        count = min(int(drawn(spec.sub_agent_count, 1, random)[0]), MOST_SUB_AGENTS)
        for started in range(0, count, spec.at_once):
            group = groups.setdefault(int(random.integers(len(main.prompts))), [])
            group += [_turns(spec, spec.sub_agents, random) for _ in range(min(spec.at_once, count - started))]
    return Conversation(main, groups)


def under_way(talk: Conversation, random: np.random.Generator) -> Conversation:
    """From a quarter to three quarters in, as AgentX starts its first conversations."""
    return talk.part(int(random.uniform(0.25, 0.75) * len(talk.main.prompts)))


@functools.lru_cache(maxsize=32)
def _in_an_hour(spec: Agents) -> dict[str, Any]:
    """The mean turn of an hour's run, which reaches the end of few long conversations."""
    random, seen = np.random.default_rng(0), []
    for _ in range(_SAMPLED):
        clock = 0.0
        while clock < _HOUR:
            talk = conversation(spec, random)
            talk = talk if clock else under_way(talk, random)
            taken = talk.main.pauses + _RESPONSE
            for turn, group in talk.groups.items():
                taken[turn] += max((agent.pauses + _RESPONSE).sum() for agent in group)
            seen.append(talk.part(0, int(np.searchsorted(clock + np.cumsum(taken), _HOUR)) + 1))
            clock += taken.sum()
    outputs = np.concatenate([agent.outputs for talk in seen for agent in talk.agents])
    spread = np.quantile(outputs, np.arange(0.001, 1, 0.002)).round().astype(int)
    return _mean_turn(seen) | {"output_tokens": Observed(spread.tolist())}


def _mean_turn(talks: list[Conversation]) -> dict[str, Any]:
    prompts, reusable, outputs, pauses = np.concatenate([agent[:4] for talk in talks for agent in talk.agents], axis=1)
    return {
        "context": round(reusable.mean()),
        "new_tokens": max(round((prompts - reusable).mean()), 1),
        "output_tokens": round(outputs.mean()),
        "pause": measured(round(float(pauses.mean()), 3), "s"),
        "in_parallel": round(len(prompts) / sum(talk.in_series for talk in talks), 2),
    }


def sessions_of(workload: Agents | Recording, count: int | str, handling: Measure) -> Sessions:
    turn = _mean_turn(workload.conversations) if isinstance(workload, Recording) else _in_an_hour(workload)
    return Sessions(count=count, workload=workload, handling=handling, **turn)


def kept_within(load: Sessions, longest: int) -> Sessions:
    """With conversations that start again, or end if they are recorded, before a request is longer than this."""
    if not load.workload or load.workload.max_context <= longest:
        return load
    with naming(f"the workload does not fit in the {longest:,} tokens that the servers take"):
        cut = (
            load.workload.within(longest)
            if isinstance(load.workload, Recording)
            else load.workload.replace(max_context=longest)
        )
    return sessions_of(cut, load.count, load.handling)
