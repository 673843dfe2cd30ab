"""A request's whole way, in closed form: a restore from a tier, prefill, a transfer of its KV, and decode."""

import math
from typing import Any

from .._core.dimensions import Count, PerSecond, Seconds, Tokens, TokensPerSecond
from .._core.terms import Term, add_up, formula, named, plain, smallest_of
from . import histogram
from .cluster import Cluster
from .histogram import Array
from .queues import Queue, queue_wait
from .steady import SteadyState
from .step_table import Requests

MARGINAL, OVERLOADED = 0.85, 1.1  # shares of the highest rate
FULLEST = 0.97  # the most at which an open loop's latencies are worked out


@formula
def user_speed(output_tokens: Tokens, ttft: Seconds, decoding: Seconds) -> TokensPerSecond:
    return output_tokens / (ttft + decoding)


@formula
def _throughput(rate: PerSecond, output_tokens: Tokens) -> TokensPerSecond:
    return rate * output_tokens


@formula
def _total_throughput(rate: PerSecond, input_tokens: Tokens, output_tokens: Tokens) -> TokensPerSecond:
    return rate * (input_tokens + output_tokens)


@formula
def _busy_share(rate: PerSecond, occupied: Seconds, channels: Count) -> Count:
    return rate * occupied / channels


class Costs:
    """What each class of request costs at each part of a cluster."""

    def __init__(self, cluster: Cluster, requests: Requests, held: float | None = None) -> None:
        self.requests, self.tables = requests, cluster.tables(requests, held)
        self.front_end = self.tables[0].front_end(requests.new, requests.cached)
        self.copies = {"restore": cluster.restores(requests.restored)} if cluster.tier else {}
        if cluster.disaggregated:
            self.copies["transfer"] = cluster.transfers(requests.prompts)


class HighestRates:
    """Those of each part, with the classes mixed by `weights`. `variation` is that of the time between all arrivals.

    A round-robin router evens out each rank's arrivals. Sessions, with None, keep to their rank, so theirs do not.
    """

    def __init__(self, costs: Costs, weights: Array, variation: float | None, *, traced: bool = False) -> None:
        self.costs, self.weights, self._variation = costs, weights, variation
        self.states: dict[str, SteadyState] = {}
        for table in costs.tables:
            seqs = Term("figure", table.max_num_seqs, (), "max_num_seqs") if traced else table.max_num_seqs
            self.states[table.server.role or "servers"] = SteadyState(
                table, weights, self.variation_at(table.ranks), seqs
            )
        *_, self.decode = self.states.values()
        self.copies = {name: copies for name, copies in costs.copies.items() if copies.occupied @ weights}
        rates = {name: state.max_rate for name, state in self.states.items()}
        rates |= {name: copies.channels / float(copies.occupied @ weights) for name, copies in self.copies.items()}
        self.max_rate = smallest_of("max_rate", "1/s", rates)
        self.binding = self.states.get(min(rates, key=lambda name: plain(rates[name])))  # None where a link binds

    def variation_at(self, ranks: int) -> float:
        return 1 if self._variation is None else self._variation / ranks


class Service:
    """A forecast's figures. The latencies are those at the rate `met`, from at most `population` requests at once."""

    ttft: Any = None  # as the next three, None if no steady state is met
    tpot: Any = None
    running: Any = None
    user_speed: Any = None

    def __init__(self, highest: HighestRates, rate: PerSecond, met: PerSecond | None, population: float) -> None:
        self.highest, self.max_rate, self.met = highest, highest.max_rate, met
        self.utilization: Count = named("utilization", "", rate / self.max_rate)
        self.status = "overloaded" if met is None else "steady" if plain(self.utilization) < MARGINAL else "marginal"
        self.limit = highest.binding.limit if highest.binding else "transfer"
        requests, weights = highest.costs.requests, highest.weights
        self.hit_rate, self.context = (
            float(requests.cached @ weights / (requests.prompts @ weights)),
            highest.decode.table.context,
        )
        self.output_tokens = histogram.mean(requests.outputs)
        self.rate = rate if plain(self.utilization) <= 1 else self.max_rate
        self.throughput = _throughput(self.rate, self.output_tokens)
        self.total_throughput = _total_throughput(self.rate, float(requests.prompts @ weights), self.output_tokens)
        self.queues: dict[str, Queue] = {}
        if met is None:
            return

        self.queues = {name: Queue(state, met, population) for name, state in highest.states.items()}
        parts = {f"on_{name}": queue.first_token for name, queue in self.queues.items()}
        for name, (times, occupied, channels) in highest.copies.items():
            load = named(f"{name}_load", "", _busy_share(met, float(occupied @ weights), channels))
            wait = queue_wait(load, occupied, weights, highest.variation_at(channels))
            parts |= {f"{name}_queue": named(f"{name}_queue", "s", wait), name: float(times @ weights)}
        self.ttft = add_up("ttft", "s", parts | {"front_end": float(highest.costs.front_end @ weights)})
        *_, decode = self.queues.values()
        self.tpot, self.decoding = decode.tpot if highest.decode.decode_steps else 0.0, decode.decoding
        self.running = named("running", "", self.rate * self.decoding)  # Little's law
        self.user_speed = user_speed(self.output_tokens, self.ttft, self.decoding)

    def least_ttft(self, percentile: float) -> float:
        """About the least that a percentile can be: the mean waits, and the steps of a prompt that long."""
        own, weights = next(iter(self.queues.values())).own_steps, self.highest.weights
        return float(plain(self.ttft) + histogram.percentile(histogram.of(own, weights), percentile) - own @ weights)


def open_loop(highest: HighestRates, rate: PerSecond) -> Service:
    utilization = plain(rate) / plain(highest.max_rate)
    met = rate if utilization <= FULLEST else named("rate_met", "1/s", FULLEST * highest.max_rate)
    return Service(highest, rate, None if utilization > OVERLOADED else met, math.inf)
