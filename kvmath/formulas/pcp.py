"""Two questions about long prompts: how evenly PCP splits them, and when one op overtakes another."""

from __future__ import annotations

from typing import NamedTuple

from .._core.arguments import Counts, counts, whole
from .._core.calls import Call
from .._core.dimensions import Count, Pairs, Tokens
from .._core.errors import one_of
from .._core.records import Field, Floats, Record, inputs_text
from .._core.search import last_within
from .._core.terms import formula, named, plain
from ..specs.deployment import Deployment
from ..specs.view import view_of
from .attention import causal_pairs
from .batch import middle_rank_end, queries_per_gpu
from .step import prefill_pass

_LONGEST_PROMPT = 2**32


@formula
def _imbalance(busiest: Pairs, all_pairs: Pairs, pcp: Count) -> Count:
    return busiest / (all_pairs / pcp)


class _Split(NamedTuple):
    paired: Count
    naive: Count


def _split(*, pcp: Count, tokens: Tokens, cached: Tokens) -> _Split:
    """The busiest rank's full causal attention over the mean: with paired chunks, and with one run each."""
    queries = queries_per_gpu(tokens, pcp)
    all_pairs = named("all_pairs", "token^2", causal_pairs(tokens, cached + tokens))
    paired = causal_pairs(queries, middle_rank_end(cached, tokens, queries))
    naive = causal_pairs(queries, cached + tokens)
    return _Split(
        paired=named("paired", "", _imbalance(paired, all_pairs, pcp)),
        naive=named("naive", "", _imbalance(naive, all_pairs, pcp)),
    )


class PcpImbalance(Record):
    """The busiest rank's causal attention over the mean of all ranks: 1 is even."""

    __slots__ = ()

    paired = Field[Floats]("x the mean, when rank r of n takes chunks r and 2n-1-r", kind=float, explained=True)
    naive = Field[Floats]("x the mean, when each rank takes one run of the prompt", kind=float, explained=True)

    def _title(self) -> str:
        return f"Attention on the busiest PCP rank: {inputs_text(self._call.numbers)}"


def pcp_imbalance(*, pcp: int, tokens: Counts, cached: Counts = 0) -> PcpImbalance:
    """How evenly `pcp` ranks share a prompt's full causal attention, with paired chunks and with a naive split.

    >>> split = pcp_imbalance(pcp=8, tokens="64K")
    >>> round(split.paired, 3), round(split.naive, 3)
    (1.0, 1.875)
    """
    numbers = {
        "pcp": whole("pcp", pcp),
        "tokens": counts("tokens", tokens),
        "cached": counts("cached", cached, least=0),
    }
    return PcpImbalance(Call(_split, {}, numbers))


def crossover(deployment: Deployment, first: str, second: str) -> int | None:
    """The prompt length from which op `first` does more FLOPs per GPU than `second`, in a prefill from scratch.

    It is 1 if `first` always does more, and None if it has not overtaken by 2^32 tokens.

    >>> from kvmath import Deployment
    >>> crossover(Deployment("glm-5.3", "h200", tp=8), "indexer", "attention")
    31270
    """
    view = view_of(deployment)
    names = prefill_pass(view, tokens=1, cached=0).on_gpu
    first, second = one_of("first", first, names), one_of("second", second, names)

    def behind(tokens: int) -> bool:
        ops = prefill_pass(view, tokens, cached=0).on_gpu
        return bool(plain(ops[first].flops) <= ops[second].flops)

    if behind(_LONGEST_PROMPT):
        return None
    low, high = _LONGEST_PROMPT // 2, _LONGEST_PROMPT  # search down from long prompts, to find the last overtaking
    while low and not behind(low):
        low, high = low // 2, low
    return last_within(behind, low, high) + 1
