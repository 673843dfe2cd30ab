"""The one search behind `plan` and `fleet`: what it is for, and each layout that starts, rated once."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.arguments import single, whole
from .._core.errors import KvmathError
from .._core.progress import progress
from .._core.terms import plain
from ..engines import Engine, engine_of
from ..engines.startup import Role
from ..formulas.memory import MemoryBudget
from ..serving.caveats import ASSUMED_CHANCE, checked_acceptance, features
from ..serving.estimate import Timing, closed_loop
from ..serving.server import Server, Workload
from ..specs.calibration import Constants, load_calibration
from ..specs.deployment import Deployment, Disaggregated
from ..specs.loading import load_tier
from ..specs.placement import HiSparse
from ..specs.tier import Tier
from ..specs.view import View, view_of
from .layouts import checked_kinds, kinds_of, layouts_of, most_servers, replicated

MOST_GPUS = 4096
_MOST_REQUESTS = 1024  # on one DP rank
_HEADROOM = 4  # without a max_model_len, servers are rated with room for requests this many times as long
_UNBOUNDED = 2**20  # tokens, for a model that states no limit
_DISCOUNTS = (1, 0.97, 0.96, 0.955)  # of the throughput, with no complication, one, two, or more
# Little of these was measured, and PP gave up to a third less than its estimate.
_DOUBTED, LEAST_CREDIT = {"PP", "PCP", "DCP"}, 0.75
_LOOKUP_CHANCE = 0.3  # assumed for a draft token that is looked up in the prompt (n-gram), where no model drafts


class Search(NamedTuple):
    base: View  # the model, the GPU, the dtypes and any max_model_len
    gpus: int
    load: Workload
    longest: int  # the request that servers must take
    ttft: float  # limits in seconds, infinite if there is none
    tpot: float
    calibration: Constants
    engine: Engine
    exclude: frozenset[str]
    tier: Tier | None

    def refusal(self, view: View) -> str | None:
        return self.engine.refusal(self.engine.as_served(view))


def search_of(base: Deployment, load: Workload, longest: int, **given: Any) -> Search:
    """From the arguments that `plan` and `fleet` share. It refuses those that no layout could mend."""
    engine, view = engine_of(given["engine"]), view_of(base)
    if view.gpu.system_memory is not None:  # the CPU shares it
        view = view_of(base.replace(gpu_memory_utilization=min(view.utilization, engine.largest_share(view))))
    accepted = checked_acceptance(given["acceptance_length"], base.draft_tokens, assumed_chance(view))
    search = Search(
        base=view,
        gpus=whole("gpus", given["gpus"], most=MOST_GPUS),
        load=load._replace(acceptance_length=accepted),
        longest=base.max_model_len or longest,
        ttft=math.inf if given["ttft"] is None else single("ttft", given["ttft"], "s"),
        tpot=math.inf if given["tpot"] is None else single("tpot", given["tpot"], "s"),
        calibration=Constants.of(load_calibration(given["calibration"])),
        engine=engine,
        exclude=checked_kinds(given["exclude"]),
        tier=None if given["tier"] is None else load_tier(given["tier"]),
    )
    if search.longest < longest:
        raise KvmathError(f"max_model_len: must hold a request's {longest:,} tokens of input and output")
    return search


def assumed_chance(base: View) -> float:
    """That a draft token is accepted, under the method that the launch lines name."""
    return ASSUMED_CHANCE if base.drafter or base.model.mtp_layers else _LOOKUP_CHANCE


def check_options(search: Search) -> None:
    """Refuse dtypes, drafts or a tier that the engine does not take. A model that it cannot run gets an empty plan."""
    base = search.base
    asked = base.replace(kv_placement=HiSparse(search.tier)) if search.tier else base
    if (reason := search.refusal(asked)) and not search.refusal(view_of(Deployment(base.model, base.gpu.spec))):
        raise KvmathError(f"{search.engine.name} does not run this: {reason}")


class Rated:
    """A layout's server in one role. Its arrays run over 1, 2, 3... requests on each DP rank, up to `held`."""

    def __init__(self, view: View, search: Search, role: Role | None, most: int) -> None:
        self.load, arguments = search.load, (search.engine, view, search.calibration, search.longest, role)
        self.server = server = Server(*arguments)
        held = min(plain(server.held(search.load.longest)), most) if server.fits else 0
        if held > plain(server.max_num_seqs) and (wider := Server(*arguments, max_num_seqs=int(held))).fits:
            self.server = server = max(server, wider, key=lambda one: plain(one.slots(search.load.longest)))
        if held and not view.args.max_model_len:  # some workspaces grow with the longest request
            roomy = server.startup.at(min(_HEADROOM * search.longest, view.model.max_context or _UNBOUNDED))
            held = min(held, plain(roomy.likely.pool.requests(search.load.longest))) if roomy.fits else held
        self.held = int(min(held, plain(server.slots(search.load.longest))))
        self.concurrency: Any = view.dp * np.arange(1.0, self.held + 1)

    @functools.cached_property
    def timing(self) -> Any:
        """When it both prefills and decodes."""
        return Timing(closed_loop(self.server, self.load, self.concurrency), self.server.calibration)

    @functools.cached_property
    def first_token(self) -> Any:
        return self.server.first_token(self.load)

    @functools.cached_property
    def prefill_rate(self) -> Any:
        return self.server.prefill_rate(self.load, self.first_token.launch)

    @functools.cached_property
    def steps(self) -> Any:
        """When it only decodes."""
        return self.server.step(self.server.decoding(self.load.mean_context, self.concurrency))


@dataclass(frozen=True, eq=False)
class Candidate:
    """One layout, with at most `most` requests on a rank."""

    view: View
    search: Search
    most: int = _MOST_REQUESTS

    @functools.cached_property
    def alone(self) -> Rated:
        """As it serves alone, or prefills for a pair."""
        return Rated(self.view, self.search, None, self.most)

    @functools.cached_property
    def decoder(self) -> Rated:
        return Rated(self.view, self.search, "decode", self.most) if self.view.shares_experts else self.alone

    @functools.cached_property
    def complications(self) -> set[str]:
        """What makes it harder to run than plain TP, or its estimate less sure."""
        unchecked = set(features(self.view, 0)) - {*features(self.search.base, 0), *self.search.calibration.spec.covers}
        named = {"pp": "PP", "pcp": "PCP", "dcp": "DCP", "hisparse": "KV offload or PIM", "multi-node": "multi-node"}
        return unchecked | {named[kind] for kind in kinds_of(self.view) if kind in named}


class Side(NamedTuple):
    candidate: Candidate
    copies: int


class Choice(NamedTuple):
    """Servers, prefill first, and their load."""

    sides: tuple[Side, ...]
    concurrency: int
    requests_per_rank: int
    ttft: float
    ttft_loaded: float
    tpot: float
    throughput: float

    @property
    def gpus(self) -> int:
        return gpus_of(self.sides)

    @property
    def score(self) -> float:
        return self.throughput * discount(self.sides)

    @property
    def doubted(self) -> bool:
        return discount(self.sides) == LEAST_CREDIT


def gpus_of(sides: Iterable[Side]) -> int:
    return sum(candidate.view.gpus * copies for candidate, copies in sides)


def discount(sides: tuple[Side, ...]) -> float:
    """The share of their throughput that servers are credited with. Being a pair is one complication."""
    complications = set().union(*(candidate.complications for candidate, _ in sides))
    if complications & _DOUBTED:
        return LEAST_CREDIT
    return _DISCOUNTS[min(len(complications) + len(sides) - 1, len(_DISCOUNTS) - 1)]


def layouts(search: Search) -> Iterator[View]:
    """Those that are not excluded."""
    return (view for view in layouts_of(search.base, search.gpus, search.tier) if not kinds_of(view) & search.exclude)


def candidates_of(views: Iterable[View], search: Search) -> list[Candidate]:
    """Those that the engine starts, with room for a request. Experts divide evenly, unless nothing else fits."""

    def may_start(view: View) -> bool:
        served = search.engine.as_served(view)
        return bool(plain(MemoryBudget(served, None, search.longest).per_rank)) and not search.refusal(view)

    every = (Candidate(view, search) for view in progress(views, "Trying layouts") if may_start(view))
    started = [candidate for candidate in every if candidate.alone.held]
    return [candidate for candidate in started if _experts_divide(candidate.view)] or started


def _experts_divide(view: View) -> bool:
    groups = (group.experts for group in view.groups if group.experts)
    return not view.ep or all(plain(view.expert_slots(experts)) % plain(view.expert_gpus) == 0 for experts in groups)


def aggregated(candidates: Iterable[Candidate], search: Search) -> Iterator[Choice]:
    """As many copies of each server as there is room for, at the concurrency that gives the most within the limits."""
    for candidate in candidates:
        view, timing = candidate.view, candidate.alone.timing
        copies = int(most_servers(search.gpus, view.gpus, view.gpu.gpus_per_node))
        within = (timing.tpot <= search.tpot) & (timing.ttft_loaded <= search.ttft)
        within &= timing.running == candidate.alone.concurrency  # more would only wait
        if copies and within.any():
            best = int(np.argmax(timing.throughput * within))
            times = timing.ttft, timing.ttft_loaded[best], timing.tpot[best]
            concurrency = (best + 1) * view.dp * copies
            yield Choice((Side(candidate, copies),), concurrency, best + 1, *times, copies * timing.throughput[best])


def settings_for(candidates: tuple[Candidate, ...], requests: int, *, limited: bool) -> list[dict[str, Any]]:
    """Each side's engine settings, with which it starts and a decode rank runs `requests`; or no more, if `limited`.

    Without a given `max_model_len`, the model's own limit is halved until the servers surely start, or else probably.
    """
    search, (*senders, last) = candidates[0].search, candidates
    startups = [
        *(side.alone.server.startup for side in senders),
        (last.decoder if senders else last.alone).server.startup,
    ]
    halved = ((search.base.model.max_context or _UNBOUNDED) >> halvings for halvings in range(20))
    longer = [] if search.base.args.max_model_len else [length for length in halved if length > search.longest]
    for verdicts in ("yes",), ("yes", "tight"):
        for length in *longer, search.longest:
            for limit in ({"max_num_seqs": requests}, {}) if limited else ({},):
                lines = [startup.at(length, max_model_len=length, **limit) for startup in startups]
                starts = all(line.fits and line.verdict in verdicts for line in lines)
                if (
                    starts
                    and min(plain(lines[-1].likely.pool.requests(search.load.longest)), lines[-1].limits.requests)
                    >= requests
                ):
                    return [line.settings for line in lines]
    return [startup.settings | {"max_model_len": search.longest} for startup in startups]


def deployed(sides: tuple[Side, ...], settings: Iterable[dict[str, Any]] = ({}, {})) -> Deployment | Disaggregated:
    copied = [replicated(side.candidate.view, side.copies, **own) for side, own in zip(sides, settings, strict=False)]
    return Disaggregated(*copied) if len(sides) > 1 else copied[0]
