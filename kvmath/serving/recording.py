"""Conversations as the simulator plays them, and those that a trace recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._core.errors import KvmathError
from .prefix_cache import Segments

Reals = npt.NDArray[np.float64]


class AgentTurns(NamedTuple):
    """One agent's requests, in order."""

    prompts: Reals
    reusable: Reals  # the start of each prompt that earlier turns computed
    outputs: Reals
    pauses: Reals  # after each answer
    segments: Sequence[Segments] = ()  # of each prompt, where they were recorded

    def part(self, start: int, stop: int | None = None) -> AgentTurns:
        return AgentTurns._make(column[start:stop] for column in self)


class Conversation(NamedTuple):
    main: AgentTurns
    groups: dict[int, list[AgentTurns]]  # the sub-agents that start after a turn of the main one

    @property
    def agents(self) -> list[AgentTurns]:
        return [self.main, *(agent for group in self.groups.values() for agent in group)]

    @property
    def requests(self) -> int:
        return sum(len(agent.prompts) for agent in self.agents)

    @property
    def in_series(self) -> int:
        """The turns on its longest path."""
        return len(self.main.prompts) + sum(max(len(one.prompts) for one in group) for group in self.groups.values())

    def part(self, start: int, stop: int | None = None) -> Conversation:
        """Some of the main agent's turns, with their sub-agents."""
        kept = range(len(self.main.prompts))[start:stop]
        groups = {turn - start: group for turn, group in self.groups.items() if turn in kept}
        return Conversation(self.main.part(start, stop), groups)

    def within(self, longest: int) -> Conversation:
        """Up to the first turn in which a request is longer than this."""
        lengths = self.main.prompts + self.main.outputs
        for turn, group in self.groups.items():
            lengths[turn] = max(lengths[turn], *((agent.prompts + agent.outputs).max() for agent in group))
        return self.part(0, int(np.argmax(np.append(lengths > longest, True))))


@dataclass(frozen=True, repr=False)
class Recording:
    """The workload of a trace's sessions."""

    name: str
    conversations: list[Conversation] = field(compare=False)
    max_context: int
    block_tokens: int
    notes: tuple[str, ...] = ()

    def within(self, longest: int) -> Recording:
        """Each ends where a request would be longer than this."""
        talks = [cut for talk in self.conversations if (cut := talk.within(longest)).requests]
        if not talks:
            raise KvmathError(f"{self.name}: every conversation starts with more")
        return replace(self, conversations=talks, max_context=longest)

    def to_dict(self) -> dict[str, str | int]:
        return {"recording": self.name, "conversations": len(self.conversations), "max_context": self.max_context}

    def __repr__(self) -> str:
        return f"<{len(self.conversations):,} conversations of {self.name}>"
