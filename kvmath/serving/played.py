"""The statistics of a simulation."""

from typing import Any

import numpy as np

from .histogram import Array
from .simulator import Simulation


class Played:
    """Of the `measured` requests. Rates are taken over the `window`, or else between their first tokens."""

    def __init__(self, simulation: Simulation, measured: Any, window: tuple[float, float] | None = None) -> None:
        arrivals, first, last = map(np.array, (simulation.arrivals, simulation.first_tokens, simulation.last_tokens))
        prompts, outputs, decoding = (
            simulation.prompts[measured],
            simulation.outputs[measured],
            (last - first)[measured],
        )
        self.requests = int(np.isfinite(last).sum())
        self.ttfts: Array = (first + simulation.front_ends - arrivals)[measured]
        self.tpots = decoding[outputs > 1] / (outputs[outputs > 1] - 1) if outputs.max() > 1 else np.zeros(1)
        self.user_speeds = outputs / (self.ttfts + decoding)
        self.ttft, self.tpot = float(self.ttfts.mean()), float(self.tpots.mean())
        self.user_speed = float(outputs.sum() / (self.ttfts + decoding).sum())
        self.hit_rate = float(simulation.cached[measured].sum() / prompts.sum())
        self.context = float(prompts.mean() + outputs.mean() / 2)

        start, end = window or np.sort(first)[measured][[0, -1]]
        if not window and (len(outputs) == len(arrivals) or start == end):  # no others fill and drain the servers
            start, end = arrivals[0], last.max()
        read, written, busy = prompts.sum(), outputs.sum(), decoding.sum()
        if window and not start and self.tpot:  # the longest answers are the likeliest to be under way at the end
            under_way = np.isfinite(first) & np.isnan(last)
            read += simulation.prompts[under_way].sum()
            written += np.minimum((end - first[under_way]) / self.tpot, simulation.outputs[under_way]).sum()
            busy += (end - first[under_way]).sum()
        self.throughput, self.running = float(written / (end - start)), float(busy / (end - start))
        self.total_throughput = float((read + written) / (end - start))
