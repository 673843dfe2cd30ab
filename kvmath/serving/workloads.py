"""The load on a service: requests that arrive at a rate, or sessions that take turns."""

import math
import re
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from .._core.arguments import counts, single
from .._core.errors import KvmathError, shown
from .._core.numerals import read_numeral
from .._core.units import Quantity
from ..specs.spec import Documented, Duration, FieldError, ReadBy, Spec, Traceable, real_between, whole_from, word_from
from .recording import Recording

LONGEST = 2**30  # tokens
MOST_SUB_AGENTS = 200  # of one conversation; a larger draw is cut
# What it takes to send, parse and template each token of an agent's prompt. `benchmarks/agents.py` fits it to AgentX.
HANDLING = "4.3 us"
NINETIETH = 1.2815515655446004  # standard deviations above the mean of a normal distribution
_PER = re.compile(r"(?:(?:requests?|reqs?|1)? *(?:/|per ) *|[rq]p)(s|sec|second|m|min|minute|h|hr|hour|day)", re.I)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

_Length = Annotated[int, whole_from(1, LONGEST)]


class Lognormal(Spec):
    """Lengths with a long tail: half are under `median` tokens, and nine in ten are under `p90`.

    >>> round(Lognormal(median=1500, p90=4000).mean)
    2010
    """

    median: _Length
    p90: _Length

    if TYPE_CHECKING:  # counts may be given as text

        def __init__(self, /, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.median <= self.p90 <= 100 * self.median:
            raise FieldError(["p90"], f"must be from 1 to 100 times the median of {self.median:,}, not {self.p90:,}")
        return self

    @property
    def sigma(self) -> float:
        """The standard deviation of a length's logarithm."""
        return math.log(self.p90 / self.median) / NINETIETH

    @property
    def mean(self) -> float:
        return self.median * math.exp(self.sigma**2 / 2)


class Observed(tuple[int, ...]):
    """Lengths that were seen, each as likely as another."""

    def __repr__(self) -> str:
        return super().__repr__() if len(self) <= 8 else f"<{len(self):,} lengths from {min(self):,} to {max(self):,}>"


Lengths: TypeAlias = int | Lognormal | Observed


def read_lengths(given: Any) -> Lengths:
    if isinstance(given, Lognormal | Observed):
        return given
    if isinstance(given, dict):
        return Lognormal(**given)
    try:
        numbers = counts("a length", given)
    except KvmathError as error:
        raise KvmathError(f"{error}; give a count, a Lognormal or a sequence of counts") from None
    if np.ndim(numbers) > 1 or not np.size(numbers) or np.max(numbers) > LONGEST:
        raise KvmathError(f"needs one or more counts of at most {LONGEST:,} tokens, in a flat list, not {shown(given)}")
    return Observed(numbers.astype(np.int64).tolist()) if np.ndim(numbers) else int(numbers)


def read_rate(given: object) -> float:
    """Requests a second.

    >>> read_rate("12 /s"), read_rate("720 requests/min"), read_rate("5 rps")
    (12.0, 12.0, 5.0)
    """
    rate = None
    if isinstance(given, str):
        number, _, suffix = read_numeral(given)
        if per := _PER.fullmatch(suffix):
            rate = float(number) / _SECONDS[per[1][0].lower()]
    elif getattr(given, "dimensionality", None) == {"[time]": -1}:
        rate = float(single("", given, "1/s"))
    if rate is None or not 1e-9 <= rate <= 1e9:
        raise KvmathError(f"needs a rate above zero, such as '12 /s' or '720 /min', not {shown(given)}")
    return rate


_Lengths = Annotated[Lengths, ReadBy(read_lengths)]
_Share = Annotated[float, real_between(0, 1)]


class Traffic(Spec):
    """Requests that arrive at `rate`, however slow the answers are: an open loop.

    - A length is a count, a `Lognormal`, or a sequence of observed counts. Inputs and outputs are independent.
    - `prefix_hit` is the share of each prompt that is already cached on the GPUs.
    - `arrivals` is `"poisson"` (independent users) or `"even"` (a load generator's fixed gaps). A trace whose arrivals
      come in bursts gives `"bursty"`, which is worked out as Poisson, with a warning.

    >>> Traffic(rate="720 /min", input_tokens="2K", output_tokens=Lognormal(median=250, p90=600)).input_tokens
    2048
    """

    rate: Annotated[Quantity, ReadBy(read_rate), Traceable("figure", "1/s")]
    input_tokens: _Lengths
    output_tokens: _Lengths
    prefix_hit: _Share = 0.0
    arrivals: Annotated[str, word_from("poisson", "even", "bursty")] = "poisson"

    if TYPE_CHECKING:  # figures are given as text or quantities

        def __init__(self, /, **fields: Any) -> None: ...


class Agent(Spec):
    """A main agent or a sub-agent. `pause` is a median, and `cached` the share of its first prompt that others left."""

    turns: _Lengths
    first_prompt: _Lengths
    cached: _Share = 0
    pause: Duration
    pause_p90: Duration

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pause > self.pause_p90 or (self.pause_p90.magnitude and not self.pause.magnitude):
            raise FieldError(["pause"], f"must be at most pause_p90, and zero only if that is, not {self.pause}")
        return self


class Agents(Documented):
    """A workload of conversations. A main agent waits for its sub-agents, which run `at_once`.

    A turn computes its `new_tokens`, and the share `kept` of them lengthens the context. With the chance
    `prefix_lost`, it computes the whole prompt. A context that would pass `max_context` starts again.
    """

    max_context: Annotated[int, whole_from(4, LONGEST)]
    pause_cap: Duration
    handling: Duration = Field(default=HANDLING, validate_default=True)
    new_tokens: _Lengths
    output_tokens: _Lengths
    kept: _Share = 1
    prefix_lost: _Share = 0
    main: Agent
    sub_agents: Agent | None = None
    with_sub_agents: _Share = 1  # of conversations
    sub_agent_count: _Lengths = 1
    at_once: Annotated[int, whole_from(1, MOST_SUB_AGENTS)] = 1

    if TYPE_CHECKING:  # figures are given as text or quantities

        def __init__(self, /, **fields: Any) -> None: ...

    @property
    def longest_first_prompt(self) -> int:
        """A longer draw is cut, to leave room for an answer and some turns."""
        return min(self.max_context * 9 // 10, self.max_context - 2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, agent in ("main", self.main), ("sub_agents", self.sub_agents):
            first = agent.first_prompt if agent else 1
            if (first.median if isinstance(first, Lognormal) else np.median(first)) > self.longest_first_prompt:
                raise FieldError([name, "first_prompt"], "must mostly be within nine tenths of max_context")
        if not self.sub_agents and (self.with_sub_agents, self.sub_agent_count, self.at_once) != (1, 1, 1):
            raise FieldError(["sub_agents"], "is required with with_sub_agents, sub_agent_count or at_once")
        return self


class Sessions(Spec):
    """`count` agents or chats, each of which sends a turn, reads the answer, pauses and sends the next: a closed loop.

    The figures are means for a turn. Its prompt is `context`, which earlier turns have computed and a prefix cache may
    still hold, followed by `new_tokens`. That and `output_tokens` may vary, as the lengths of `Traffic` do. A session
    with sub-agents has a mean of `in_parallel` turns going at once. `handling` is a time for each token of a prompt,
    besides its tokenising. With a `workload`, from `load_sessions`, the simulator plays its conversations in place of
    the mean turn.

    >>> Sessions(count=32, context="100K", new_tokens=3300, output_tokens=900, pause="8 s").context
    102400
    """

    count: Annotated[int, whole_from(1, 10**9)]
    context: Annotated[int, whole_from(0, LONGEST)]
    new_tokens: _Lengths
    output_tokens: _Lengths
    pause: Duration
    in_parallel: Annotated[float, real_between(1, 1000)] = 1
    handling: Duration = Field(default="0 s", validate_default=True)
    workload: Agents | Recording | None = None

    if TYPE_CHECKING:  # figures are given as text or quantities

        def __init__(self, /, **fields: Any) -> None: ...

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Another mean turn is no longer that of the `workload`, which is dropped."""
        same_turn = changes.keys() <= {"count", "handling"}
        return super().replace(**({} if same_turn else {"workload": None}) | changes)
