"""The layouts that meet a workload's limits, best first."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .._core.arguments import Counts, Measure, real, whole
from .._core.tables import Table
from .._core.terms import plain
from .._core.unit_names import readable
from ..formulas.cost import price_of
from ..serving.caveats import assumed_acceptance_note
from ..serving.estimate import Estimate, estimate
from ..serving.server import Workload
from ..specs.calibration import Calibration
from ..specs.deployment import Deployment
from ..specs.hardware import Hardware
from ..specs.loading import Source
from ..specs.model import Model
from ..specs.tier import Tier
from .options import ROWS_SHOWN, Option, Options
from .pairs import choices_of
from .search import (
    LEAST_CREDIT,
    Candidate,
    Choice,
    Search,
    assumed_chance,
    candidates_of,
    check_options,
    layouts,
    search_of,
)
from .why_not import beyond_context, why_none, why_not

_SMALLER_PLANS = 24  # the most that the first choice is compared with
_VARIATIONS = 2  # the most options that decode on one layout


@dataclass(frozen=True, repr=False)
class Plan(Options[Option]):
    """Options, best first. If there is none, `notes` says what binds and how near the best came."""

    notes: tuple[str, ...]
    _search: Search = field(compare=False)

    def why_not(self, layout: str) -> str:
        """Why a layout is absent, or where it stands. Write it as the table does: `"prefill TP2; decode TP4 x PP2"`.

        >>> plan("llama-3.1-8b", "h100", gpus=2, input_tokens=1000, output_tokens=100).why_not("TP4")
        'It takes 4 GPUs, and the plan has 2.'
        """
        return why_not(layout, [option._choice for option in self], self._search)

    def _table(self, options: Sequence[Option]) -> Table:
        header = [
            "layout",
            "GPUs",
            "concurrency",
            "TTFT with wait",
            "TPOT",
            "TPOT range",
            "throughput",
            "cost of 1M output tokens",
        ]
        shown = len(header) - (options[0].cost_per_hour is None)
        rows = [
            (
                o._layout,
                o.gpus,
                o.concurrency,
                o.ttft_loaded,
                o.tpot,
                _range(o),
                o.throughput,
                o.cost_per_million_tokens,
            )
            for o in options
        ]
        title = f"{self._title}: estimates for the best {len(rows)} of {len(self)} options"
        return Table(title, [row[:shown] for row in rows], header[:shown])


def plan(
    model: Model | Source,
    hardware: Hardware | Source,
    *,
    gpus: int,
    input_tokens: int | str,
    output_tokens: int | str,
    ttft: Measure | None = None,
    tpot: Measure | None = None,
    prefix_hit: float = 0.0,
    weight_dtype: str = "auto",
    kv_dtype: str = "auto",
    draft_tokens: int = 0,
    draft_model: Model | Source | None = None,
    acceptance_length: float | None = None,
    tier: Tier | Source | None = None,
    calibration: Calibration | Source | None = None,
    engine: str | None = None,
    exclude: Iterable[str] | str = (),
    max_model_len: int | str | None = None,
    price: float | str | None = None,
) -> Plan:
    """Each layout of at most `gpus` that the engine starts and that meets the limits, best first.

    It searches TP, PP, DP, EP, PCP and DCP, aggregated and disaggregated, and with HiSparse if a `tier` is given.
    `exclude` drops kinds of layout by those names, or `"multi-node"`. The `ttft` limit counts the wait.
    `max_model_len` is the longest request that the servers must take; by default they take the longest that fits.
    With the `price` of a GPU for an hour, options have their costs.

    >>> options = plan("llama-3.1-70b", "h100", gpus=8, input_tokens=2048, output_tokens=512, tpot="30 ms")
    >>> options[0].commands[0].startswith("vllm serve meta-llama/Llama-3.1-70B")
    True
    """
    dtypes = {"weight_dtype": weight_dtype, "kv_dtype": kv_dtype, "draft_tokens": draft_tokens}
    base = Deployment(model, hardware, **dtypes, draft_model=draft_model, max_model_len=max_model_len)
    prompt, output = whole("input_tokens", input_tokens), whole("output_tokens", output_tokens)
    limits = {"gpus": gpus, "ttft": ttft, "tpot": tpot, "exclude": exclude}
    given = {"acceptance_length": acceptance_length, "tier": tier, "calibration": calibration, "engine": engine}
    search = search_of(
        base, Workload(prompt, output, real("prefix_hit", prefix_hit)), prompt + output, **limits, **given
    )
    check_options(search)
    hourly = None if price is None else price_of("price", price)

    candidates = [] if beyond_context(search) else candidates_of(layouts(search), search)
    choices = _ranked(candidates, search)
    notes = [] if choices else [why_none(candidates, search), *search.engine.notes()]
    if any(a.throughput < b.throughput for a, b in itertools.pairwise(choices[:ROWS_SHOWN])):
        notes.append("A simpler or better-measured layout ranks higher, unless another leads by more than its doubt.")
    if draft_tokens and acceptance_length is None:
        notes.append(assumed_acceptance_note(plain(search.load.acceptance_length), assumed_chance(search.base)))
    title = f"{base.model.name} on {search.gpus} x {base.hardware.name}, {prompt:,} in and {output:,} out"
    options = tuple(Option(choice, hourly, estimate_of) for choice in choices)
    return Plan(options, (*notes, *base.model.notes), title, search)


def _range(option: Option) -> str:
    return " to ".join(readable(end.magnitude, "s") for end in option._result.tpot_range)


def estimate_of(option: Option, concurrency: Counts | None = None) -> Estimate:
    search = option._search
    given = {"calibration": search.calibration.spec, "engine": search.engine.name, **search.load._asdict()}
    return estimate(option.servers, concurrency=option.concurrency if concurrency is None else concurrency, **given)


def _ranked(candidates: list[Candidate], search: Search) -> list[Choice]:
    """By score, but the first never has less throughput than the first of a plan on fewer GPUs.

    It could otherwise, by the discounts or by rounding to whole clients, so those plans are tried, on the layouts that
    come near enough to matter. A little-measured layout never comes first by this, only by leading by its doubt.
    """

    def with_another_client(choice: Choice) -> float:
        return choice.throughput * (1 + 1 / choice.concurrency)

    if not (choices := choices_of(candidates, search)):
        return choices
    first = smaller = choices[0]
    near = [choice for choice in choices if with_another_client(choice) > LEAST_CREDIT * first.throughput]
    rivals = list({candidate: None for choice in near for candidate, _ in choice.sides})
    gpus = search.gpus
    for _ in range(_SMALLER_PLANS):
        gpus = min(gpus - 1, smaller.gpus)
        fewer = choices_of(rivals, search._replace(gpus=gpus))
        if not any(with_another_client(choice) > first.throughput for choice in fewer):
            break
        smaller = fewer[0]
        if first.doubted or not smaller.doubted:
            first = max(first, smaller, key=lambda choice: choice.throughput)
    return list(_varied([first, *(choice for choice in choices if choice.sides != first.sides)]))


def _varied(choices: list[Choice]) -> Iterator[Choice]:
    """Ten prefill sides for one decode side are one answer. A layout that serves alone is always kept."""
    seen = Counter(choice.sides[0].candidate for choice in choices if len(choice.sides) == 1)
    for choice in choices:
        decode, paired = choice.sides[-1].candidate, len(choice.sides) > 1
        if not paired or seen[decode] < _VARIATIONS:
            seen[decode] += paired
            yield choice
