"""One deployment as its engine runs it: the pool, the limits on a step, and how long each kind of step takes.

A prompt is cut into equal chunks of at most the token budget. Under PP, the running requests are dealt into one
micro-batch for each stage. Those go round the pipeline in a fixed order, so a round takes as long as the slowest of
them, and a step means such a round. The chunks of a long prompt go into successive micro-batches.
"""

import functools
from typing import Any, NamedTuple

from .._core.dimensions import TOKEN, BytesPerSecond, Constant, Count, PerSecond, Seconds, Tokens
from .._core.terms import (
    Term,
    add_up,
    by_degree,
    ceil_div,
    floor_div,
    folded,
    maximum,
    minimum,
    named,
    plain,
    splits,
    total,
)
from ..engines import Engine
from ..engines.startup import Role, start
from ..formulas.batch import Batch, Segment, decode_segment, prefill_segment
from ..formulas.hierarchy.placement import placement_of
from ..formulas.hierarchy.tiers import sent_per_gpu
from ..formulas.kv_cache import NO_BYTES, require_cache, shard
from ..formulas.memory import if_known
from ..formulas.step import Forward, prefill_pass
from ..specs.calibration import Constants
from ..specs.deployment import Deployment, Disaggregated
from ..specs.view import View, model_view, view_of
from .step_time import Cost, anchored, copy_time, cost_of, deviations, eager_layers, timed

_GATHERS = ("pcp_gather", "dcp_gather")
# A short prefill replays a CUDA graph, like a decode step. Measured, 8 tokens did and 128 did not; a ramp joins them.
IN_A_GRAPH, RAMP = Constant(8, "token"), Constant(120, "token")
USUAL_FIRST_WAVE = 0.1  # InferenceX's clients send ten requests each


def busiest_rank(per_rank: Count, ranks: int, most: Count) -> Count:
    """About the largest of the ranks' Poisson counts of chunks, in a step that has any and has room for `most`."""
    largest = minimum(per_rank + deviations(ranks) * per_rank**0.5, floor_div(most, 1))
    return named("busiest_rank", "", maximum(largest, maximum(per_rank, 1)))


def after_burst(first_wave: Count) -> Count:
    """How much of the others' work a benchmark's requests meet, against one whose clients send ten each.

    The `first_wave` is the share of the requests that are sent together at the start. On average, half of those others
    come before a request and half after.
    """
    return named("after_burst", "", 1 - (first_wave - USUAL_FIRST_WAVE) / 2)


def interference(c: Constants, first_wave: Count) -> Count:
    """The share of the others' prefills that falls in a request's decoding, and not before its first token."""
    return named("interference", "", minimum(c.prefill_interference * after_burst(first_wave), 1))


class Workload(NamedTuple):
    """Like requests."""

    input_tokens: Tokens
    output_tokens: Tokens
    prefix_hit: Count = 0
    acceptance_length: Count = 1

    @property
    def longest(self) -> Tokens:
        return self.input_tokens + self.output_tokens

    @property
    def mean_context(self) -> Tokens:
        return named("mean_context", "token", self.input_tokens + floor_div(self.output_tokens, 2))

    @property
    def new_and_cached(self) -> tuple[Tokens, Tokens]:
        """The last token of a prompt is always computed."""
        prompt = self.input_tokens
        cached = named("cached", "token", minimum(floor_div(prompt * self.prefix_hit, 1), prompt - TOKEN))
        return named("new_tokens", "token", prompt - cached), cached

    def prefix_tokenising(self, c: Constants) -> Seconds:
        """A server must tokenise a cached prefix before it can find it."""
        return named("prefix_tokenising", "s", self.new_and_cached[1] / TOKEN * c.tokenising)


class Chunks(NamedTuple):
    number: Count
    tokens: Tokens  # in each
    mean_cached: Tokens  # before the middle one, which costs the mean
    last_cached: Tokens


class Prompt(NamedTuple):
    """The costs of one prompt's steps."""

    chunks: Count
    mean_chunk: Cost
    last_chunk: Cost | None  # where stages overlap
    stages: Count
    eager_layers: Count
    new_tokens: Count


class FirstToken:
    """The time to the first token on an idle server, once it has found any cached prefix."""

    def __init__(self, prompt: Prompt, c: Constants) -> None:
        parts = timed(prompt.mean_chunk, c)
        self.chunk = add_up("chunk_step", "s", parts)
        on_gpu = named("all_chunks", "s", prompt.chunks * self.chunk)
        if prompt.last_chunk:  # the first stage works through every chunk; the last chunk then passes the other stages
            last = folded("last_chunk", "s", add_up("step", "s", timed(prompt.last_chunk, c)))
            on_gpu = named("pipelined", "s", (on_gpu + (prompt.stages - 1) * last) / prompt.stages)
        # A short prompt waits for the CPU to launch its kernels. Gathers of KV hold up the CPU and the GPU alike.
        self.launch = least = named("launch", "s", anchored(prompt.eager_layers * c.launch_time, c))
        if gathers := [parts[name] for name in _GATHERS if name in parts]:
            least = least + folded("gathers", "s", prompt.chunks * total(gathers) / prompt.stages)
        self.prefill = named("prefill", "s", maximum(on_gpu, least))
        front_end = named("front_end", "s", c.first_token_time + prompt.new_tokens * c.tokenising)
        self.ttft = named("ttft", "s", self.prefill + front_end)


class Server:
    """It is started for requests of up to `longest` tokens. Its limits and its pool are those of one DP rank."""

    def __init__(
        self, engine: Engine, view: View, c: Constants, longest: Tokens, role: Role | None = None, **settings: Any
    ) -> None:
        self._arguments: Any = functools.partial(Server, **settings), (engine, view, c, longest, role)
        self.engine, self.calibration, self.role = engine, c, role
        self.startup = startup = start(engine, view, longest, role, **settings)
        self.view, self.queries = startup.view, 1 + view.draft_tokens
        self.fits = if_known(lambda: startup.read(lambda one: one.fits))  # None for a GPU with no stated memory

        tokens: Any = maximum(startup.read(lambda one: one.limits.tokens), 2 * self.queries)
        seqs: Any = minimum(
            maximum(startup.read(lambda one: one.limits.requests), 1), tokens // self.queries * plain(view.pp)
        )
        traced = view is not view.untraced()
        self.token_budget: Any = Term("figure", tokens, (), "token_budget", "token") if traced else tokens
        self.max_num_seqs: Count = Term("figure", seqs, (), "max_num_seqs") if traced else seqs
        # The overhead bears on a step's time where a placement offloads what does not fit.
        offloads = placement_of(self.view).tier and view.kv_cache_memory is None
        self._overhead = startup.read(lambda one: one.overhead_at("likely")) if offloads else NO_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments = self._arguments
        return make, arguments

    def with_calibration(self, c: Constants) -> "Server":
        make, (engine, view, _, longest, role) = self._arguments
        server: Server = make(engine, view, c, longest, role)
        return server

    @property
    def stalls(self) -> Count | None:
        """1 where prompts share a pipeline with decoding requests."""
        return by_degree(self.view.pp, 1, lambda: 0, lambda: 1) if splits(self.view.pp) and not self.role else None

    def held(self, length: Tokens) -> Count:
        """How many requests of this length the pool holds."""
        if self.fits is None:
            return self.max_num_seqs
        return folded("held_per_rank", "", self.startup.read(lambda one: one.likely.pool.requests(length)))

    def slots(self, length: Tokens) -> Count:
        """How many run at once. One does even if none is thought to fit, since the KV memory is itself an estimate."""
        return named("slots", "", minimum(maximum(self.held(length), 1), self.max_num_seqs))

    def chunks(self, load: Workload) -> Chunks:
        new, cached = load.new_and_cached
        count = named("chunks", "", ceil_div(new, self.token_budget))
        tokens = named("chunk", "token", new / count)
        middle = named("before_chunk", "token", cached + (new - tokens) / 2)
        return Chunks(count, tokens, middle, load.input_tokens - tokens)

    def decoding(self, context: Tokens, running: Count) -> Segment:
        """One micro-batch of the `running` requests. Separate servers have the mean, and lock-step ranks the most."""
        view = self.view
        ranks = view.ranks if view.shares_experts else 1
        on_server = maximum(running / (view.dp / ranks), 1) if splits(view.dp) else running
        on_rank = ceil_div(on_server, ranks) if view.shares_experts else on_server
        requests = named("requests", "", ceil_div(on_rank, view.pp) if splits(view.pp) else on_rank)
        segment = decode_segment(view, context, running, resident=on_rank)
        routed = (ceil_div(on_server, view.pp) if view.shares_experts else requests) * segment.queries
        tokens = named("tokens", "token", requests * segment.queries)
        return segment._replace(requests=requests, tokens=tokens, logits=tokens, routed=routed)

    def prefilling(self, chunks: Chunks, sharing: Count, busiest: Count = 1) -> Segment:
        """`sharing` chunks in one server's micro-batch, which as a mean need not be a whole number."""
        view = self.view
        one = prefill_segment(view, chunks.tokens, chunks.mean_cached)
        requests = maximum(sharing / view.ranks, busiest) if view.shares_experts else sharing
        tokens, routed = requests * one.tokens, sharing * one.routed
        return one._replace(requests=requests, resident=requests, tokens=tokens, routed=routed, logits=requests * TOKEN)

    def cost(self, *segments: Segment) -> Cost:
        return cost_of(Forward(self.view, Batch(*segments), self._overhead))

    def step(self, *segments: Segment) -> Seconds:
        return add_up("step", "s", timed(self.cost(*segments), self.calibration))

    def prompt(self, load: Workload) -> Prompt:
        view, chunks = self.view, self.chunks(load)
        mean = cost_of(prefill_pass(view, chunks.tokens, chunks.mean_cached))
        launched = minimum(maximum((chunks.tokens - IN_A_GRAPH) / RAMP, 0), 1)
        eager = folded("eager_layers", "", launched * eager_layers(view))
        last = cost_of(prefill_pass(view, chunks.tokens, chunks.last_cached)) if splits(view.pp) else None
        return Prompt(chunks.number, mean, last, view.pp, eager, load.new_and_cached[0] / TOKEN)

    def first_token(self, load: Workload) -> FirstToken:
        return FirstToken(self.prompt(load), self.calibration)

    def prefill_rate(self, load: Workload, launch: Seconds) -> PerSecond:
        """The prompts a second of a server that only prefills, with every step full on every rank and stage."""
        view, chunks = self.view, self.chunks(load)
        per_step = named("per_step", "", self.token_budget / chunks.tokens)
        full = self.prefilling(chunks, per_step * view.ranks if view.shares_experts else per_step)
        full_step = folded("full_step", "s", maximum(self.step(full), launch))
        return named("prefill_rate", "1/s", view.dp * view.pp * per_step / (chunks.number * full_step))

    def send_time(self, tokens: Tokens, bandwidth: BytesPerSecond) -> Seconds:
        return copy_time(folded("floor", "s", sent_per_gpu(self.view, self.view, tokens) / bandwidth), self.calibration)

    def receive_time(self, tokens: Tokens, bandwidth: BytesPerSecond) -> Seconds:
        return copy_time(folded("floor", "s", shard(self.view, tokens).total / bandwidth), self.calibration)


def pairing_refusal(prefill: Server, decode: Server) -> str | None:
    engine, views = decode.engine, [server.view.untraced() for server in (prefill, decode)]
    return if_known(lambda: engine.pairing_refusal(*views)) if all(map(engine.applies_to, views)) else None


def views_of(servers: Deployment | Disaggregated) -> tuple[View | None, View]:
    """Of the prefill side, if it is separate, and of what decodes."""
    if isinstance(servers, Disaggregated):
        require_cache(model_view(servers.decode.model), "prefill has nothing to pass on")
        return view_of(servers.prefill), view_of(servers.decode)
    return None, view_of(servers)


def servers_of(
    engine: Engine, prefill: View | None, decode: View, c: Constants, longest: Tokens
) -> tuple[Server, Server]:
    """The server that prefills and the one that decodes, which are one unless there is a `prefill` side."""
    if prefill is None:
        return (server := Server(engine, decode, c, longest)), server
    return Server(engine, prefill, c, longest, "prefill"), Server(engine, decode, c, longest, "decode")
