"""A server's step times for a mix of requests, tabulated once for the queueing formulas and the simulator to read."""

import functools
from bisect import bisect_right
from typing import Any, NamedTuple, Self

import numpy as np

from .._core.terms import plain
from ..formulas.batch import prefill_segment
from . import histogram
from .histogram import Array
from .server import IN_A_GRAPH, RAMP, Server, Workload
from .step_time import slowed, timed


class Requests(NamedTuple):
    """Classes of prompt by rising `new`, and independent classes of output; or single requests."""

    weights: Array
    new: Array  # tokens to compute
    cached: Array
    restored: Array  # the part of `cached` that comes from a tier
    outputs: Array

    @classmethod
    def of(cls, weights: Array, prompts: Array, outputs: Array, hits: Any, on_gpus: Any = None) -> Self:
        """The last token of a prompt is always computed."""
        cached = np.minimum(np.floor(hits), prompts - 1)
        restored = cached - np.minimum(hits if on_gpus is None else on_gpus, cached)
        return cls(weights, prompts - cached, cached, restored, outputs)

    @property
    def prompts(self) -> Array:
        return self.new + self.cached

    def cut_to(self, longest: float) -> Self:
        """With no prompt or answer that could not be in a request of `longest` tokens."""
        prompts = np.minimum(self.prompts, longest - 1)
        outputs = np.minimum(self.outputs, longest - prompts.min())
        return self.of(self.weights, prompts, outputs, self.cached, self.cached - self.restored)

    def grouped(self) -> Self:
        """Single requests as classes."""
        order = np.argsort(self.new)
        columns = [histogram.of(tokens, self.weights, order) for tokens in (self.new, self.cached, self.restored)]
        return type(self)(histogram.WEIGHTS, *np.round([*columns, histogram.of(self.outputs, self.weights)], 3))

    def as_seen_by(self, server: Server) -> Self:
        """A decode server computes the prompt's last token again, which gives the first token of the answer."""
        if server.role == "prefill":
            return self._replace(outputs=np.ones_like(self.outputs))
        return self._replace(new=np.ones_like(self.new), cached=self.prompts - 1) if server.role else self


class StepTable:
    """A step takes `decode(batch)`. Chunks of prompts add their attention, and what they add to `linear(tokens)`.

    `linear` is the time of everything but attention, with that many tokens on every rank. Of `ranks` in all, each
    `lockstep` share experts and so step together. `held` stands in for the pool's count where prefixes are shared.
    """

    def __init__(
        self,
        server: Server,
        requests: Requests,
        acceptance_length: float,
        held: float | None = None,
        handling: float = 0,
    ) -> None:
        view, self._handling = server.view, handling
        self.server, self.requests, self.acceptance = server, requests.as_seen_by(server), acceptance_length
        self.ranks, self.lockstep, self.stages = view.dp, view.ranks if view.shares_experts else 1, view.pp
        self.budget, self.max_num_seqs = int(server.token_budget), int(plain(server.max_num_seqs))
        self._stall = plain(slowed(1.0, server.stalls, server.calibration.pipeline_stall))
        self.lookahead = int(server.engine.schedules_ahead)

        # A long answer is in more steps, so the means of what is in a step are weighted by output.
        weights, new, cached, _, outputs = self.requests
        self.tokens_a_step = np.clip(outputs - 1, 1, acceptance_length)  # drafts cannot go beyond the answer's end
        self.decode_steps = (outputs - 1) / self.tokens_a_step
        self.by_output = histogram.WEIGHTS * outputs / histogram.mean(outputs)
        prompt, written = float((new + cached) @ weights), float(outputs / 2 @ self.by_output)
        self.context = prompt + written
        variance = histogram.variation(new + cached, weights) * prompt**2
        variance += histogram.variation(outputs, self.by_output) * written**2
        self.size_variation = variance / self.context**2
        self.held = held or float(plain(server.held(round(self.context))))

        batches = np.unique(np.geomspace(1, self.max_num_seqs / view.pp + 1, 24).round()) * view.pp
        self._batches, self._tokens = np.append(0, batches), np.unique(np.geomspace(1, self.budget, 40).round())
        decodes = self._decode_time(batches, round(self.context))
        # The table and the classes in one call.
        linear, attention = self.prefill_times(np.append(self._tokens, new), np.append(0 * self._tokens, cached))
        self._linear, self.attention = linear[: len(self._tokens)], attention[len(self._tokens) :]
        self._linear = self._stalled(self._linear)
        self._decodes = np.append(min(linear[0], decodes[0]), decodes)

        self._unshared = 0 * self._tokens
        if self.lockstep > 1:
            alone, _ = self.prefill_times(self._tokens, 0 * self._tokens, batch=1)
            self._unshared = np.maximum(self._stalled(alone) - self.linear(self._tokens / self.lockstep), 0) / (
                1 - 1 / self.lockstep
            )

    def _stalled(self, step: Any) -> Any:
        """With what its prompts add to the shortest step slowed as under load. `front_end` keeps an idle TTFT right."""
        return step + (self._stall - 1) * (step - self._linear[0])

    def _decode_time(self, batch: Any, context: Any) -> Any:
        return self.server.step(self.server.decoding(context, batch * self.ranks))

    def prefill_times(self, new: Array, cached: Array, batch: int | None = None) -> tuple[Array, Array]:
        """For a prompt on every rank: one chunk's step without attention, and the attention of all its chunks."""
        chunks = self.server.chunks(Workload(new + cached, 1, (cached + 0.5) / (new + cached)))
        middle = prefill_segment(self.server.view, chunks.tokens, chunks.mean_cached, batch or self.ranks)
        parts = timed(self.server.cost(middle), self.server.calibration)
        attention = sum(parts.pop(name, 0) for name in ("attention", "indexer", "top_k", "dcp_gather"))
        return np.asarray(sum(parts.values())), np.asarray(self._stall * chunks.number * attention)

    def front_end(self, new: Array, cached: Array, *, as_played: bool = False) -> Array:
        """What an idle server's TTFT has besides its steps: the reply, an MoE's launches, and filling a pipeline."""
        c = self.server.calibration
        on_cpu = np.asarray(plain(c.first_token_time) + (new + cached) * (plain(c.tokenising) + self._handling))
        if not self.server.view.experts and self.stages == 1:
            return on_cpu
        idle = self.server.first_token(Workload(new + cached, 1, (cached + 0.5) / (new + cached)))
        chunks = np.ceil(new / self.budget)
        steps = np.ceil(chunks / self.stages)
        if as_played and self.stages > 1:  # the scheduler fills whole steps, and deals out what is left
            left = new - (steps - 1) * self.stages * self.budget
            steps = ((steps - 1) * self.budget + left / np.ceil(left / self.budget)) / (new / chunks)
        return np.asarray(on_cpu + idle.prefill - steps * self._stalled(idle.chunk))

    def decode(self, batch: Array | float) -> Any:
        return np.interp(batch, self._batches, self._decodes)

    def linear(self, tokens: Array | float) -> Any:
        return np.interp(tokens, self._tokens, self._linear)

    def unshared(self, tokens: Array | float) -> Any:
        """What a chunk costs its own rank, apart from attention and the experts' work, which lock-step ranks share."""
        return np.interp(tokens, self._tokens, self._unshared)

    def longest_step(self, batch: float, weights: Array) -> float:
        """With the whole token budget spent."""
        tokens = batch * self.server.queries / self.stages
        attention = (self.attention @ weights) / (self.requests.new @ weights) * (self.budget - tokens)
        return float(self.decode(batch) + self.linear(self.budget) - self.linear(tokens) + attention)

    def longer_context(self, contexts: Array) -> Array:
        """What a request of each context adds to a decode step, beyond one of the mean context."""
        batch = max(min(self.held, self.max_num_seqs) // (2 * self.stages), 1) * self.stages
        steps = self._decode_time(batch, np.round(np.append(contexts, self.context)))
        return np.asarray((steps[:-1] - steps[-1]) / batch)

    @functools.cached_property
    def lookups(self) -> list[list[float]]:
        """`decode`, `linear` and `unshared` at every whole number."""
        every = np.arange(max(self.budget, self.max_num_seqs) + 2.0)
        return [time(every).tolist() for time in (self.decode, self.linear, self.unshared)]

    def prompt_times(self, new: float, cached: float) -> Array:
        """The attention and the front end of one prompt whose hit is known only as it is admitted, by interpolation."""
        axis, times = self._prompt_grid
        row, column = (min(bisect_right(axis, tokens), len(axis) - 1) - 1 for tokens in (new, cached + 1))
        down, across = ((n - axis[at]) / (axis[at + 1] - axis[at]) for n, at in ((new, row), (cached + 1, column)))
        return np.asarray(
            (1 - across, across)
            @ (times[row, column : column + 2] * (1 - down) + times[row + 1, column : column + 2] * down)
        )

    @functools.cached_property
    def _prompt_grid(self) -> tuple[list[float], Array]:
        longest = 4 * max(self.requests.prompts.max(), IN_A_GRAPH + RAMP)
        axis = np.unique([*np.geomspace(1, longest, 60).round(), IN_A_GRAPH, IN_A_GRAPH + RAMP])
        new, cached = np.meshgrid(axis, axis - 1, indexing="ij")
        return axis.tolist(), np.stack(
            [self.prefill_times(new, cached)[1], self.front_end(new, cached, as_played=True)], axis=-1
        )
