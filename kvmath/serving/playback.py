"""Each kind of load, as classes of request for the formulas and as single requests for the simulator."""

import math
from collections import deque

import numpy as np

from .._core.progress import progress
from . import histogram
from .cluster import Cluster
from .histogram import Array
from .played import Played
from .prefix_cache import Segments
from .simulator import Simulation
from .step_table import Requests
from .trace import Trace
from .workloads import Sessions, Traffic

PAUSE_SIGMA = 1.18  # lognormal, with a p99 of 16 medians: coding agents' 81.4 s and 5.2 s (vLLM's blog, 2026-05-06)
_BATCH = 1000  # requests between two looks at the progress bar
_SAMPLED = 5000  # requests of a trace, from which the sharing of prefixes is taken


def lengths_of(load: Traffic | Sessions | Trace) -> Requests:
    """Classes of request, or a trace's single ones, with no more hits than `Traffic` states."""
    if isinstance(load, Trace):
        return Requests.of(
            np.full(len(load), 1 / len(load)), load.input_tokens.astype(float), load.output_tokens.astype(float), 0
        )
    outputs = histogram.of_lengths(load.output_tokens)
    if isinstance(load, Sessions):
        return Requests.of(histogram.WEIGHTS, load.context + histogram.of_lengths(load.new_tokens), outputs, 0)
    prompts = histogram.of_lengths(load.input_tokens)
    return Requests.of(histogram.WEIGHTS, prompts, outputs, prompts * load.prefix_hit)


def with_trace_hits(cluster: Cluster, trace: Trace, each: Requests) -> tuple[Requests, float | None]:
    """With the hits of one cache as large as all the ranks', and how many of these requests a full pool holds."""
    if not (grain := trace._block_tokens):
        return each, None
    length, pool = round(each.prompts.mean()), cluster.pool
    caches, hits = cluster.caches(length, grain, cluster.prefill.view.dp), []
    for request in progress(range(len(trace)), "Finding prefix hits"):
        segments = trace._segments(request)
        hits.append([pool.hit(cache.find(segments)) for cache in caches])
        for cache in caches:
            cache.store(segments, each.outputs[request])

    full, used, held, running = cluster.caches(length, grain)[0], 0.0, [], deque[tuple[Segments, float]]()
    shares = pool.share(each.prompts + each.outputs / 2) + 0 * each.outputs
    for request in range(0, len(trace), cluster.prefill.view.dp)[:_SAMPLED]:
        running.append((segments := trace._segments(request), shares[request]))
        used += shares[request] - full.shared(segments)
        full.acquire(segments)
        while used > 1 and len(running) > 1:
            oldest, share = running.popleft()
            used -= share - sum(tokens for _, tokens in oldest) * full.token_share + full.release(oldest, 0)
        held.append(len(running) / used)
    found = Requests.of(each.weights, each.prompts, each.outputs, np.max(hits, axis=1), np.array(hits)[:, 0])
    return found, float(np.mean(held[len(held) // 2 :]))


def play_traffic(cluster: Cluster, traffic: Traffic, longest: float, count: int, router: str, seed: int) -> Played:
    """Arrivals and lengths each have their own stream, so that a longer replay starts with the same requests."""
    for_gaps, for_inputs, for_outputs = np.random.default_rng(seed).spawn(3)
    gaps = np.ones(count) if traffic.arrivals == "even" else for_gaps.exponential(1, count)
    prompts, outputs = (
        histogram.drawn(traffic.input_tokens, count, for_inputs),
        histogram.drawn(traffic.output_tokens, count, for_outputs),
    )
    each = Requests.of(np.full(count, 1 / count), prompts, outputs, prompts * traffic.prefix_hit).cut_to(longest)
    # Equal answers would keep for ever the waves in which the servers happened to fill, so the unmeasured ones vary.
    warm_up = each.outputs[: count // 10]
    warm_up[:] = np.maximum(warm_up * for_outputs.uniform(0.5, 1.5, len(warm_up)), 1).round()
    arrivals = (np.cumsum(gaps) - gaps[0]) / traffic.rate.magnitude
    return Played(_open_loop(cluster, arrivals, each, router), slice(count // 10, count - count // 20))


def play_trace(cluster: Cluster, trace: Trace, longest: float, arrivals: Array, router: str) -> Played:
    """As many of its requests as there are `arrivals`."""
    count = len(arrivals)
    each = Requests(np.full(count, 1 / count), *(column[:count] for column in lengths_of(trace).cut_to(longest)[1:]))
    return Played(_open_loop(cluster, arrivals, each, router, trace if trace._block_tokens else None), slice(None))


def _open_loop(
    cluster: Cluster, arrivals: Array, each: Requests, router: str, prefixes: Trace | None = None
) -> Simulation:
    simulation = Simulation(cluster, cluster.tables(each.grouped()), prefixes._block_tokens if prefixes else None)
    simulation.add(each)
    for first in progress(range(0, len(arrivals), _BATCH), "Replaying"):
        for request, time in enumerate(arrivals[first : first + _BATCH].tolist(), first):
            simulation.run_until(time)
            segments = prefixes._segments(request) if prefixes else None
            simulation.send(request, segments, simulation.route(router, None, request, segments), time)
    simulation.run_until(math.inf)
    return simulation
