"""The mean waits of one DP rank under steady arrivals. Percentiles are the simulator's.

step        = (decode + lockstep_wait) / (1 - prefill_share)
first_token = slot_wait + prefill_queue + step_wait + own_steps
"""

import math

import numpy as np

from .._core.dimensions import Count, PerSecond, Seconds
from .._core.terms import add_up, formula, maximum, minimum, named, plain, solved
from . import histogram
from .histogram import Array
from .steady import SteadyState


@formula
def _step(decode: Seconds, lockstep_wait: Seconds, prefill_share: Count) -> Seconds:
    """Decoding gets the time that prefills leave."""
    return (decode + lockstep_wait) / (1 - prefill_share)


@formula
def _kingman(load: Count, service: Seconds, variability: Count) -> Seconds:
    """For Poisson arrivals this is Pollaczek and Khinchine's formula."""
    return load / (1 - load) * service * variability


@formula
def _slot_wait(all_taken: Count, slot_rate: PerSecond, rank_rate: PerSecond, variability: Count) -> Seconds:
    """Allen and Cunneen's formula, in which `all_taken` is Erlang's C."""
    return all_taken / (slot_rate - rank_rate) * variability


@formula
def _step_left(step: Seconds, queue: Seconds, prefill_share: Count, uneven: Seconds, longest_step: Seconds) -> Seconds:
    """Of the step that a prompt joins. It is longer for the prompts that queue, and an arrival favours long steps."""
    return minimum(step / 2 + queue / (1 + prefill_share) + uneven, longest_step / 2)


@formula
def _step_wait(steps_ahead: Count, step_met: Seconds, stalled_share: Count, step_left: Seconds) -> Seconds:
    """Half of the step under way, the next if it is already scheduled, and the prompts that arrive meanwhile."""
    return steps_ahead * step_met + stalled_share * (step_left + step_met / 2)


@formula
def _backlog(arriving_share: Count, in_queue: Seconds, already_met: Seconds, prefill_share: Count) -> Seconds:
    """Prompts that came while a request queued and prefilled, and those that come during theirs, slow its decoding."""
    return maximum(arriving_share * in_queue - already_met, 0) / (1 - prefill_share)


@formula
def _slowest(
    full_decode: Seconds, other_slots: Count, prefill: Seconds, steps: Count, longest_step: Seconds
) -> Seconds:
    """A request's mean step if every other slot gets a new prompt while it decodes."""
    return minimum(full_decode + other_slots * prefill / steps, longest_step)


@formula
def _tpot(step: Seconds, backlog: Seconds, steps: Count, slowest: Seconds, acceptance_length: Count) -> Seconds:
    return minimum(step + backlog / steps, slowest) / acceptance_length


def erlang_c(servers: float, utilization: float) -> float:
    """The chance that all of `servers` are busy.

    >>> round(erlang_c(2, 0.5), 4)
    0.3333
    """
    fewer = servers - np.arange(min(int(servers), 2000))
    odds = 1 + np.exp(np.minimum(np.cumsum(np.log(fewer / (servers * utilization))), 600)).sum()
    return float(1 / (odds * (1 - utilization) + utilization))


def queue_wait(load: Count, services: Array, weights: Array, arrival_variation: float) -> Seconds:
    """The mean wait for one server, with Kraemer and Langenbach-Belz's cut for regular arrivals."""
    variation = arrival_variation + histogram.variation(services, weights)
    cut = math.exp(-2 * (1 - plain(load)) * (1 - arrival_variation) ** 2 / (3 * plain(load) * variation + 1e-12))
    return _kingman(load, float(services @ weights), variation / 2 * cut)


class Queue:
    """One rank, where the whole deployment gets `rate`, below its highest, from at most `population` requests."""

    def __init__(self, state: SteadyState, rate: PerSecond, population: float) -> None:
        table, weights, poisson = state.table, state.weights, state.arrival_variation
        self._state, self._rank_rate = state, named("rank_rate", "1/s", rate / table.ranks)
        rank_rate, population = self._rank_rate, max(population / table.ranks, 1)
        steps = state.steps_at(plain(rank_rate))
        decode = self._read("decode", "s", steps.decode[0])
        # The tabulated steps can be a hair off, which must not take the share to 1.
        prefill = self._read("prefill", "s", min(steps.prefill[0], 0.999 / plain(rank_rate)))
        share = named("prefill_share", "", rank_rate * prefill)
        lockstep_wait = self._read("lockstep_wait", "s", steps.lockstep_wait[0])
        self.step = step = _step(decode, lockstep_wait, share)
        longest = maximum(self._read("full_budget_step", "s", table.longest_step(steps.batch[0], weights)), step)

        # A prompt holds the queue for its own work, and for the decoding in the share of steps that it fills.
        filled = table.requests.new / steps.room[0] / table.stages
        services = steps.own_steps[0] - (steps.steps[0] - filled) * steps.decode[0]
        steps_taken = max(float(filled @ weights), 0 if state.decode_steps else 1 / state.by_slots)
        load = named("prefill_load", "", minimum(rank_rate * (prefill + steps_taken * (decode + lockstep_wait)), 0.999))
        queue = named("prefill_queue", "s", queue_wait(load, services, weights, poisson))

        # Regular arrivals keep out of one another's way, so they meet fewer of the other prefills.
        met = named("step_met", "s", step * (1 - share * (1 - poisson)))
        uneven = named("uneven", "s", self._read("step_deviation", "s", steps.variance[0] ** 0.5) ** 2 / step / 2)
        others = named("others_running", "", rank_rate * table.lockstep * step * state.decode_steps)
        busy = named("busy", "", 1 - math.e ** (0 - others) * decode / step)
        stalled = named("stalled_share", "", poisson * share + lockstep_wait / step)
        left = _step_left(met, queue, share, uneven, longest)
        parts = {
            "slot_wait": self._wait_for_slot(population),
            "prefill_queue": queue,
            "step_wait": _step_wait(busy * (0.5 + table.lookahead) + uneven / met, met, stalled, left),
            "own_steps": self._read("own_steps", "s", steps.own_steps[0] @ weights),
        }
        if table.server.role == "decode":  # it is admitted in one step, and runs in another once its KV has come
            parts["admission_wait"] = parts["step_wait"]
        self.own_steps, self.first_token = steps.own_steps[0], add_up("first_token", "s", parts)

        backlog = _backlog(
            poisson * share, queue + self._read("service", "s", services @ weights), stalled * left, share
        )
        slots = min(plain(state.slots), population)
        full, other_slots = self._read("decode_when_full", "s", table.decode(slots)), slots * table.lockstep - 1

        def time_a_token(decode_steps: float, acceptance_length: float) -> Seconds:
            slowest = _slowest(full, other_slots, prefill, decode_steps, longest)
            return _tpot(step, backlog, decode_steps, slowest, acceptance_length)

        # TPOT is a mean over requests, among which the short ones feel the backlog most.
        harmonic_steps = 1 / histogram.mean(1 / np.maximum(table.decode_steps, 1))
        self.tpot = time_a_token(harmonic_steps, round(1 / histogram.mean(1 / table.tokens_a_step), 9))
        self.decoding = named("decoding", "s", state.decode_steps * time_a_token(max(state.decode_steps, 1), 1))

    def _read(self, name: str, unit: str, value: float) -> Count:
        """A figure from the table of steps."""
        return solved(name, unit, float(value), self._rank_rate)

    def _wait_for_slot(self, population: float) -> Seconds:
        """Erlang's C depends on how many deviations the mean batch lies below the slots.

        Requests leave at a rate that grows as the batch to the power `fixed_share`, and the batch varies by its
        `dispersion`. That distance is then the one that slots / fixed_share / dispersion plain servers would have.
        """
        state, table = self._state, self._state.table
        sizes = table.size_variation if state.pool_binds else 0
        slot_rate = named("slot_rate", "1/s", state.by_slots / self._read("full_step", "s", plain(state.full_step)))
        servers = max(plain(state.slots) / state.fixed_share / max(state.dispersion + sizes, 0.05), 1)
        chance = erlang_c(servers, plain(self._rank_rate) / plain(slot_rate)) * min(state.decode_steps, 1)
        all_taken = self._read("all_taken", "", round(chance * max(1 - plain(state.slots) / population, 0), 9))
        holding = (1 + histogram.variation(table.requests.outputs)) * (1 + sizes) - 1
        return _slot_wait(all_taken, slot_rate, self._rank_rate, (state.arrival_variation + holding) / 2)
