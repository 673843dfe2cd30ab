"""A fixed number of clients, each of which sends its next request as soon as it has its last reply.

others      = (requests running on a server - 1) x what one prompt adds to its steps
tpot        = decode step / acceptance_length + prefill_interference x others / output
ttft_loaded = ttft + the rest of `others` + a few steps, or longer if requests wait for a slot
throughput  = concurrency x output / (ttft_loaded + (output - 1) x tpot)
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.arguments import Counts, counts, real
from .._core.calls import Call, as_step
from .._core.dimensions import TOKEN, Count, Seconds, Tokens
from .._core.errors import KvmathError
from .._core.records import Bools, Field, Ints, Measured, inputs_text
from .._core.tables import Table
from .._core.terms import Term, add_up, ceil_div, folded, formula, if_at_most, maximum, minimum, named, plain, splits
from .._core.units import Quantity
from ..engines import Engine, engine_of
from ..formulas.batch import Batch
from ..formulas.records import DeploymentRecord, beyond_limit
from ..formulas.step import Forward, prefill_pass
from ..specs.calibration import Calibration, Constants, load_calibration
from ..specs.deployment import Deployment, Disaggregated, label, layout_text
from ..specs.loading import Source
from ..specs.view import View
from .caveats import assumed_acceptance_note, checked_acceptance, doubt, server_notes
from .disaggregated import PairTiming
from .server import (
    USUAL_FIRST_WAVE,
    FirstToken,
    Prompt,
    Server,
    Workload,
    after_burst,
    busiest_rank,
    interference,
    pairing_refusal,
    servers_of,
    views_of,
)
from .step_time import Cost, slowed, timed, with_attention_apart


class Loop(NamedTuple):
    """A closed loop before any calibrated constant."""

    load: Workload
    concurrency: Count
    running: Count
    servers: Count  # DP ranks, or groups of them that share experts and so step together
    prompt: Prompt
    decode: Cost
    busy: Cost  # a step that prefills
    prompts_per_step: Count  # that such a step amounts to
    stalls: Count | None
    first_wave: Count


@formula
def _in_a_busy_step(per_step: Count) -> Count:
    """The mean of a Poisson count, where it is not zero."""
    return per_step / (1 - math.e ** (0 - per_step))


def _chunks_per_step(view: View, mean: Count, of_a_prompt: Count) -> Count:
    """In a step that has any. Lock-step ranks and micro-batches prefill side by side when prompts coincide."""
    if not (view.shares_experts or splits(view.pp)):
        return maximum(mean, 1)
    side_by_side, at_once = view.pp * (view.ranks if view.shares_experts else 1), minimum(of_a_prompt, view.pp)
    return maximum(mean, minimum(at_once * _in_a_busy_step(mean / at_once), side_by_side))


def first_wave_of(concurrency: Count, requests: Count | None) -> Count:
    if requests is None:
        return USUAL_FIRST_WAVE
    if np.any(plain(requests) < plain(concurrency)):
        raise KvmathError("requests: must be at least the concurrency, since each client sends one or more")
    return named("first_wave", "", concurrency / requests)


def closed_loop(server: Server, load: Workload, concurrency: Count, first_wave: Count = USUAL_FIRST_WAVE) -> Loop:
    view, chunks = server.view, server.chunks(load)
    servers = view.replicas if view.shares_experts else view.dp
    steps = named("steps", "", load.output_tokens / TOKEN / load.acceptance_length)
    # Even if every step is full of prompts, no more requests run than can start during one request's steps.
    started = named("started_per_rank", "", ceil_div(steps * view.pp * server.token_budget, load.new_and_cached[0]))
    running = named("running", "", minimum(concurrency, view.dp * minimum(server.slots(load.mean_context), started)))
    mean = named("mean_chunks", "", running / servers * chunks.number / steps)
    in_step = named("chunks_per_step", "", _chunks_per_step(view, mean, chunks.number))
    busiest: Count = 1
    if view.shares_experts:
        busiest = busiest_rank(mean / view.ranks / view.pp, view.ranks, server.token_budget / chunks.tokens)
    decoding = server.decoding(load.mean_context, running)
    prefilling = server.prefilling(chunks, maximum(in_step / view.pp, 1) if splits(view.pp) else in_step, busiest)
    decode = server.cost(decoding)
    return Loop(
        load=load,
        concurrency=concurrency,
        running=running,
        servers=servers,
        prompt=server.prompt(load),
        decode=decode,
        busy=with_attention_apart(server.cost(decoding, prefilling), decode),
        prompts_per_step=named("prompts_per_step", "", in_step / chunks.number),
        stalls=server.stalls,
        first_wave=first_wave,
    )


class Timing(FirstToken):
    def __init__(self, loop: Loop, c: Constants) -> None:
        super().__init__(loop.prompt, c)
        self.running, concurrency, output = loop.running, loop.concurrency, loop.load.output_tokens / TOKEN
        later = output - 1  # the tokens that follow the first
        self.step = add_up("step", "s", timed(loop.decode, c))
        per_token = self.step / loop.load.acceptance_length

        # While a request is served, each other on its server is replaced once.
        busy = folded("busy_step", "s", add_up("step", "s", timed(loop.busy, c)))
        per_prompt = named("per_prompt", "s", (busy - self.step) / loop.prompts_per_step)
        per_server = named("per_server", "", maximum(loop.running / loop.servers, 1))
        prefills = named("others_prefills", "s", (per_server - 1) * per_prompt)
        others = slowed(prefills, loop.stalls, c.pipeline_stall)
        interrupting = interference(c, loop.first_wave)
        self.tpot = named("tpot", "s", per_token + interrupting * others / output)

        # The prefills that do not interrupt its decoding come before its first token, as do steps already scheduled.
        queueing = named("queueing", "s", prefills * (1 - interrupting * later / output))
        scheduling = c.waiting_steps * self.step * (1 - 1 / per_server)
        # That wait never makes a server slower than serving its requests in turn, which matters for replies of a token.
        in_turn = named("in_turn", "s", (per_server - 1) * (self.ttft + later * per_token - per_prompt))
        scheduling = named("scheduling", "s", minimum(scheduling, maximum(in_turn, 0)))
        # Little's law, where some wait for a slot: `running` requests leave in the time that one holds it.
        in_slot = named(
            "in_slot", "s", output * per_token + slowed(per_server * per_prompt, loop.stalls, c.pipeline_stall)
        )
        backlog = if_at_most(concurrency, loop.running, 0, concurrency / loop.running * in_slot - later * self.tpot)
        backlog = named("backlog", "s", backlog)
        alone = self.ttft + loop.load.prefix_tokenising(c)
        self.ttft_with_room = alone + queueing + scheduling
        self.ttft_loaded = named(
            "ttft_loaded", "s", maximum(self.ttft_with_room, backlog * after_burst(loop.first_wave))
        )
        self.ttft_in_a_burst = maximum(alone + prefills / 2, self.ttft_loaded)  # if every client sends at once
        # A short benchmark waits less only because its queue empties at the end, so it serves no more.
        latency = maximum(self.ttft_with_room, backlog) + later * self.tpot
        self.throughput = named("throughput", "token/s", concurrency * loop.load.output_tokens / latency)


_MOSTLY_RUNNING = 0.8  # of the requests that have room
_NOTICED = 0.1  # of a TTFT


@dataclass
class _Served:
    """The numbers behind an `Estimate`."""

    view: View
    prefill: View | None
    engine: Engine
    calibration: Constants
    acceptance_given: bool
    input_tokens: Tokens
    output_tokens: Tokens
    concurrency: Count
    prefix_hit: Count
    acceptance_length: Count
    requests_sent: Count | None = None

    def __post_init__(self) -> None:
        load = Workload(self.input_tokens, self.output_tokens, self.prefix_hit, self.acceptance_length)
        self.servers = prefill, decode = servers_of(
            self.engine, self.prefill, self.view, self.calibration, load.longest
        )
        view, c, self.load = decode.view, self.calibration, load
        first_wave = first_wave_of(self.concurrency, self.requests_sent)
        self.timing = timing = (
            Timing(closed_loop(decode, load, self.concurrency, first_wave), c)
            if prefill is decode
            else PairTiming(prefill, decode, load, self.concurrency, first_wave)
        )
        self.tpot, self.ttft, self.ttft_loaded = timing.tpot, timing.ttft, timing.ttft_loaded
        self.throughput, self.running = timing.throughput, timing.running

        step = Forward(view, Batch(decode.decoding(load.mean_context, self.running))).floor
        accepted = load.acceptance_length if self.acceptance_given else 1 + view.draft_tokens  # a floor assumes nothing
        self.tpot_floor = step / accepted if view.draft_tokens else step
        self.ttft_floor = prefill_pass(prefill.view, *load.new_and_cached).floor
        low, high = doubt(view, c.spec, plain(load.prefix_hit), self.prefill)
        self.tpot_low, self.tpot_high = maximum(self.tpot * low, self.tpot_floor), self.tpot * high
        self.ttft_low = maximum(timing.ttft_with_room * c.ttft_low, self.ttft_floor)
        self.ttft_high = timing.ttft_in_a_burst * c.ttft_high

    @property
    def fits(self) -> Any:
        prefill, decode = self.servers
        if prefill.fits is None or decode.fits is None:
            return None
        holds = plain(decode.held(self.load.longest)) * decode.view.dp >= self.concurrency
        return holds & prefill.fits & decode.fits & (prefill is decode or not pairing_refusal(prefill, decode))

    @property
    def prefix_tokenising(self) -> Seconds:
        return self.load.prefix_tokenising(self.calibration)

    @property
    def held(self) -> Count:
        return self.servers[1].held(self.load.mean_context)

    @property
    def slots(self) -> Count:
        return self.servers[1].slots(self.load.mean_context)


class Estimate(DeploymentRecord):
    """Calibrated figures for a closed loop of requests. Each range should hold nine in ten servers."""

    __slots__ = ()

    tpot = Measured("s", "estimate")
    tpot_low = Measured("s", "low end of its range", explained=False)
    tpot_high = Measured("s", "high end of its range", explained=False)
    tpot_floor = Measured("s", "floor, for those running at their mean context", explained=False)
    ttft = Measured("s", "estimate, with no queue")
    ttft_floor = Measured("s", "floor", explained=False)
    ttft_loaded = Measured("s", "estimate, with the wait")
    ttft_low = Measured("s", "low end of its range", explained=False)
    ttft_high = Measured("s", "high end of its range", explained=False)
    throughput = Measured("token/s", "estimate, of output on the whole deployment")
    running = Field[Ints]("requests at once; the rest wait", kind=int)
    fits = Field[Bools | None]("with every request at its full length", kind=bool)

    @property
    def tpot_range(self) -> tuple[Quantity, Quantity]:
        return self.tpot_low, self.tpot_high

    @property
    def ttft_range(self) -> tuple[Quantity, Quantity]:
        """About `ttft_loaded`, which for one client with no cached prefix is `ttft`."""
        return self.ttft_low, self.ttft_high

    def _title(self) -> str:
        usual = {"prefix_hit": 0, "acceptance_length": 1}
        numbers = {name: n for name, n in self._call.numbers.items() if name not in usual or n != usual[name]}
        servers = label(self._view.deployment)
        if prefill := self._call.specs["prefill"]:
            sender = prefill.deployment
            servers += f", after prefill on {sender.gpus} x {prefill.gpu.name or 'GPU'} ({layout_text(sender)})"
        return f"Estimate for {servers}: {inputs_text(numbers)}"

    def _sections(self, traced: _Served) -> Iterator[tuple[str, Term]]:
        yield "one decode step", as_step(traced.timing.step, "step", "s")
        yield "one chunk of a prefill", as_step(traced.timing.chunk, "chunk_step", "s")

    def _tables(self) -> list[Table]:
        """A sweep has a row for each point, and no room for the ranges and floors."""
        (table,) = super()._tables()
        if not table.header:
            return [table]
        kept = [place for place, name in enumerate(table.header) if not name.endswith(("_low", "_high", "_floor"))]
        header, rows = [table.header[n] for n in kept], [[row[n] for n in kept] for row in table.rows]
        key = "All are estimates; only ttft_loaded counts the wait. to_rows() and --csv add ranges and floors."
        return [Table(table.title, rows, header, [key, *self.notes])]

    def _columns(self) -> dict[str, Any]:
        columns = super()._columns() | self._view.columns()
        if prefill := self._call.specs["prefill"]:
            columns |= {f"prefill_{name}": cell for name, cell in prefill.columns().items() if name != "model"}
        return columns

    def _notes(self) -> Iterator[str]:
        numbers, servers = self._call.numbers, self._call.result.servers
        longest, concurrency = numbers["input_tokens"] + numbers["output_tokens"], numbers["concurrency"]
        yield from beyond_limit(self._view.model, longest)
        yield from server_notes(servers[0], servers[1], int(np.max(longest, initial=0)), numbers["prefix_hit"])
        if self._call.specs["prefill"] and np.any(concurrency > 1):
            yield "The TTFT range is from servers that do both phases. Measured pairs have often waited longer."
        if np.any(self._call.read(("prefix_tokenising",)) > _NOTICED * self.ttft.magnitude):
            yield "A client also waits while the cached prefix is tokenised. ttft_loaded counts that; ttft does not."
        held, slots = (self._call.read((name,)) * self._view.dp for name in ("held", "slots"))
        if np.any(held == 0):
            yield "Not even one request fits; these figures are for one at a time."
        if np.any(full := (held > 0) & (slots <= self.running) & (slots < concurrency)):
            cause = "max_num_seqs allows" if np.any(full & (slots < held)) else "The KV cache holds"
            yield f"{cause} fewer requests than the concurrency, and the rest wait."
        if np.any(self.running < _MOSTLY_RUNNING * np.minimum(slots, concurrency)):
            yield "Prefill cannot keep up with decode, so many requests wait for it."
        if self._view.draft_tokens and not self._call.specs["acceptance_given"]:
            yield assumed_acceptance_note(numbers["acceptance_length"])


def estimate(
    deployment: Deployment | Disaggregated,
    *,
    input_tokens: Counts,
    output_tokens: Counts,
    concurrency: Counts = 1,
    requests: Counts | None = None,
    prefix_hit: float = 0.0,
    acceptance_length: float | None = None,
    calibration: Calibration | Source | None = None,
    engine: str | None = None,
) -> Estimate:
    """TPOT, TTFT and throughput for a closed loop of `concurrency` requests under continuous batching.

    `deployment` may be a `Disaggregated` pair. Requests that the KV cache does not hold wait: `ttft_loaded` counts that
    and the other queues. `engine`, such as `"vllm 0.33"`, sets the KV memory and the tokens in a step. `requests` is
    how many a benchmark sends in all, by default ten for each client: the fewer, the more its opening burst weighs.

    `prefix_hit` is the share of each prompt that is already cached on the GPUs. `acceptance_length` is the mean number
    of tokens that a speculative step yields. `calibration` defaults to the newest shipped, so pin it in CI.

    >>> from kvmath import Deployment
    >>> served = estimate(Deployment("llama-3.1-8b", "h100"), input_tokens=1000, output_tokens=1000)
    >>> served.tpot_floor < served.tpot_range[0] < served.tpot < served.tpot_range[1]
    True
    """
    prefill, view = views_of(deployment)
    numbers = {
        "input_tokens": counts("input_tokens", input_tokens),
        "output_tokens": counts("output_tokens", output_tokens),
        "concurrency": counts("concurrency", concurrency),
        "prefix_hit": real("prefix_hit", prefix_hit),
        "acceptance_length": checked_acceptance(acceptance_length, view.draft_tokens),
        **({} if requests is None else {"requests_sent": counts("requests", requests)}),
    }
    specs = {
        "view": view,
        "prefill": prefill,
        "engine": engine_of(engine),
        "calibration": Constants.of(load_calibration(calibration)),
        "acceptance_given": acceptance_length is not None,
    }
    return Estimate(Call(_Served, specs, numbers))
