"""A closed loop over separate prefill and decode workers.

Prefill is one queue, which prompts reach at random. Its wait sets how many of the requests are left to decode, and
their number sets the decode step.
"""

from typing import Any, NamedTuple

import numpy as np

from .._core.dimensions import TOKEN, Count, PerSecond, Seconds
from .._core.terms import ceil_div, formula, if_at_most, maximum, minimum, named, plain, smallest_of, solved, word_where
from ..formulas.collectives import transfer_link
from ..specs.calibration import Constants
from .server import USUAL_FIRST_WAVE, Server, Workload, after_burst, interference


@formula
def _utilization(concurrency: Count, in_flight: Count, waiting: Count) -> Count:
    """The root u of concurrency = u x (in_flight + waiting x u / (1 - u)), which is Little's law with an M/D/1 wait."""
    root = ((in_flight - concurrency) ** 2 + 4 * concurrency * waiting) ** 0.5
    return 2 * concurrency / (in_flight + concurrency + root)


class Pair(NamedTuple):
    """The two sides at one decode batch. The fields broadcast."""

    ttft: Seconds  # with the KV transfer, and no queue
    prefill: Seconds  # of one prompt alone
    capacity: PerSecond  # the requests that prefill and both ends of the transfer sustain
    step: Seconds  # of decode
    load: Workload
    c: Constants
    first_wave: Count = USUAL_FIRST_WAVE

    @property
    def ttft_alone(self) -> Seconds:
        """What a lone client waits."""
        return self.ttft + self.load.prefix_tokenising(self.c)

    @property
    def tpot(self) -> Seconds:
        return named("tpot", "s", self.step / self.load.acceptance_length)

    @property
    def unqueued(self) -> Seconds:
        """A request's whole time, if it never waits."""
        return named("unqueued", "s", self.ttft_alone + (self.load.output_tokens / TOKEN - 1) * self.tpot)

    def decode_rate(self, running: Count) -> PerSecond:
        """The requests a second that keep this many decoding."""
        return named("decode_rate", "1/s", running / (self.load.output_tokens / TOKEN * self.tpot))

    def rate(self, concurrency: Count) -> PerSecond:
        """Requests a second, if decode admits them all. A client waits for the others, but never for itself."""
        others = named("others_share", "", 1 - 1 / concurrency)
        # As on one server: a few steps, and a share of the others' prefills, since clients send in bunches.
        scheduling = named("scheduling", "s", others * self.c.waiting_steps * self.step)
        bunched = named("bunched", "", (concurrency - 1) * (1 - interference(self.c, self.first_wave)))
        in_flight = named("in_flight", "", self.capacity * (self.unqueued + scheduling) + bunched)
        waiting = named("waiting", "", self.capacity * others * self.prefill / 2)
        return named("rate", "1/s", self.capacity * _utilization(concurrency, in_flight, waiting))

    def concurrency(self, rate: Any) -> Any:
        """The inverse of `rate`, on plain numbers: the clients that give this rate. It must be below `capacity`."""
        waiting = rate * (self.c.waiting_steps * self.step + self.prefill / 2 * rate / (self.capacity - rate))
        bunched = (1 - interference(self.c, self.first_wave)) * rate / self.capacity
        middle = rate * self.unqueued + waiting - bunched
        return (middle + np.sqrt(np.maximum(middle**2 - 4 * (1 - bunched) * waiting, 0))) / (2 * (1 - bunched))


class PairTiming:
    def __init__(self, prefill: Server, decode: Server, load: Workload, concurrency: Count, first_wave: Count) -> None:
        c, first = decode.calibration, prefill.first_token(load)
        bandwidth = transfer_link(prefill.view, decode.view)[1].bandwidth
        send = named("send", "s", prefill.send_time(load.input_tokens, bandwidth))
        receive = named("receive", "s", decode.receive_time(load.input_tokens, bandwidth))
        self.chunk, transfer = first.chunk, named("kv_transfer", "s", maximum(send, receive))
        self.ttft = named("ttft", "s", first.ttft + transfer)
        rates = {
            "prefill_rate": prefill.prefill_rate(load, first.launch),
            "send_rate": prefill.view.dp / send,
            "receive_rate": decode.view.dp / receive,
        }
        most = named("admitted", "", minimum(concurrency, decode.view.dp * decode.slots(load.mean_context)))
        fullest = decode.step(decode.decoding(load.mean_context, most))
        pair = Pair(self.ttft, first.prefill, smallest_of("capacity", "1/s", rates), fullest, load, c, first_wave)

        batch = solved(
            "batch", "", _decode_batch(decode, pair, plain(concurrency), plain(most)), most, pair.rate(concurrency)
        )
        self.step = decode.step(decode.decoding(load.mean_context, batch))
        pair = pair._replace(step=self.step)
        with_room = pair.rate(concurrency)  # where decode cannot hold every request, it may be what binds
        rate = if_at_most(concurrency, most, with_room, minimum(with_room, pair.decode_rate(most)))
        rate = named("served_rate", "1/s", rate)
        self.tpot, self.running = pair.tpot, minimum(ceil_div(rate, pair.decode_rate(1)), batch)
        waited = if_at_most(concurrency, 1, 0, maximum(concurrency / with_room - pair.unqueued, 0))
        backlog = named("backlog", "s", (concurrency / rate - concurrency / with_room) * after_burst(first_wave))
        self.ttft_loaded = named("ttft_loaded", "s", pair.ttft_alone + named("waited", "s", waited) + backlog)
        self.ttft_with_room = self.ttft_loaded
        self.ttft_in_a_burst = maximum(pair.ttft_alone + (concurrency - 1) / 2 / pair.capacity, self.ttft_loaded)
        self.throughput = named("throughput", "token/s", rate * load.output_tokens)


def _decode_batch(server: Server, pair: Pair, concurrency: Any, most: Any) -> Any:
    """The smallest batch that decodes requests as fast as they come, by bisection on the requests of a rank."""
    load, view = Workload(*map(plain, pair.load)), server.view.untraced()
    if view is not server.view:
        server = Server(server.engine, view, Constants.of(pair.c.spec), load.longest, server.role)
    pair = Pair(
        plain(pair.ttft), plain(pair.prefill), plain(pair.capacity), 0, load, server.calibration, plain(pair.first_wave)
    )
    too_few: Any = 0
    enough: Any = ceil_div(most, view.dp)
    while np.any(enough - too_few > 1):
        middle = plain(ceil_div(too_few + enough, 2))
        at_middle = pair._replace(step=server.step(server.decoding(load.mean_context, minimum(middle * view.dp, most))))
        keeps_up = plain(at_middle.decode_rate(middle * view.dp)) >= at_middle.rate(concurrency)
        too_few, enough = word_where(keeps_up, too_few, middle), word_where(keeps_up, middle, enough)
    return minimum(enough * view.dp, most)
