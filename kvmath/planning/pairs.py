"""Pair prefill servers with decode servers, and split the GPUs between them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.progress import progress
from ..serving.disaggregated import Pair
from .layouts import most_servers
from .search import Candidate, Choice, Rated, Search, Side, aggregated, gpus_of

_BUSIEST = 0.95  # of what prefill and the transfer sustain; beyond it the queue grows far faster than the throughput
_MOST_PAIRS, _PARTNERS = 3000, 3  # tried in all, and besides those for each layout
_SPLITS, _HALVINGS = 16, 24  # of the GPUs that are tried at a rate, and of the range of rates


class _Senders(NamedTuple):
    """Prefill servers. Each field has an entry for each."""

    size: Any  # GPUs
    ttft: Any
    prefill: Any
    send: Any
    rate: Any  # prompts a second


class _Receivers(NamedTuple):
    """Decode servers."""

    size: Any
    receive: Any
    intake: Any  # requests a second whose KV it can receive
    rate: Any  # and that it can decode within the TPOT limit


def disaggregated(senders: list[Candidate], receivers: list[Candidate], search: Search) -> Iterator[Choice]:
    """Each prefill layout with the decode layout that suits it best, and the other way round."""
    refusal, load = search.engine.role_refusal, search.load
    senders, receivers = ([s for s in servers if s.view.gpus < search.gpus] for servers in (senders, receivers))
    senders = [s for s in senders if not s.view.placement and not refusal(s.alone.server.view, "prefill")]
    receivers = [s for s in receivers if s.view.pcp == 1 and not refusal(s.alone.server.view, "decode")]
    receivers = [s for s in receivers if s.decoder.held and s.decoder.steps[0] / load.acceptance_length <= search.tpot]
    if not senders or not receivers:
        return
    # KV goes faster within a node, so a pair may do better on one node than on all the GPUs.
    budgets = {search.gpus, min(search.gpus, search.base.gpu.gpus_per_node)}
    splits = [split for gpus in sorted(budgets) for split in _Pairs(senders, receivers, search, gpus).best_splits()]
    used_senders, used_receivers = set(), set()
    for split in sorted(splits, key=lambda split: -split.rate):
        sender, receiver = split.prefill.candidate, split.decode.candidate
        if (sender not in used_senders or receiver not in used_receivers) and (choice := _loaded(split, search)):
            used_senders.add(sender)
            used_receivers.add(receiver)
            yield choice


class _Split(NamedTuple):
    prefill: Side
    decode: Side
    rate: float  # the most requests a second within the limits
    ttft: float
    capacity: float
    step: float


class _Pairs:
    """Arrays over the pairs of layouts that the engine can join, on at most `gpus`."""

    def __init__(self, senders: list[Candidate], receivers: list[Candidate], search: Search, gpus: int) -> None:
        self.senders, self.receivers, self.search, self.gpus = senders, receivers, search, gpus
        gpu, load = search.base.gpu, search.load
        self.node, bandwidth = gpu.gpus_per_node, gpu.link(max(gpus, 2)).bandwidth

        send = np.array([s.alone.server.send_time(load.input_tokens, bandwidth) for s in senders])
        p = _Senders(
            size=np.array([s.view.gpus for s in senders]),
            ttft=np.array([s.alone.first_token.ttft for s in senders]),
            prefill=np.array([s.alone.first_token.prefill for s in senders]),
            send=send,
            rate=np.minimum([s.alone.prefill_rate for s in senders], np.array([s.view.dp for s in senders]) / send),
        )
        rates = [_decode_rates(s.decoder, search) for s in receivers]
        receive = np.array([s.decoder.server.receive_time(load.input_tokens, bandwidth) for s in receivers])
        d = _Receivers(
            size=np.array([s.view.gpus for s in receivers]),
            receive=receive,
            intake=np.array([s.view.dp for s in receivers]) / receive,
            rate=np.array([own[-1] for own in rates]),
        )
        # All receivers' batches in one rising table: receiver j's rates, as shares of its highest, lie after 2j.
        self._shares = np.concatenate([2 * j + own / own[-1] for j, own in enumerate(rates)])
        self._steps = np.concatenate([s.decoder.steps[: len(own)] for s, own in zip(receivers, rates, strict=True)])

        ttft = p.ttft[:, None] + np.maximum(p.send[:, None], d.receive)
        possible = (ttft <= search.ttft) & (p.size[:, None] + d.size <= gpus)
        if_divisible = gpus / ((p.size / p.rate)[:, None] + d.size / np.minimum(d.rate, d.intake))
        self.i, self.j = self._joinable(if_divisible * possible)
        self.p, self.d = _Senders(*(field[self.i] for field in p)), _Receivers(*(field[self.j] for field in d))
        self.ttft, self.ceiling = ttft[self.i, self.j], if_divisible[self.i, self.j]

    def _joinable(self, promise: Any) -> Any:
        """The indices of the most promising pairs that the engine takes."""
        tried = np.zeros(promise.shape, bool)
        tried.flat[np.argsort(-promise, axis=None)[:_MOST_PAIRS]] = True
        for axis in 0, 1:
            ranked = np.argsort(-promise, axis)
            np.put_along_axis(tried, ranked[:_PARTNERS] if axis == 0 else ranked[:, :_PARTNERS], True, axis)
        refusal = self.search.engine.pairing_refusal
        senders, receivers = ([one.alone.server.view for one in side] for side in (self.senders, self.receivers))
        pairs = np.argwhere(tried & (promise > 0)).tolist()
        joined = [(i, j) for i, j in pairs if not refusal(senders[i], receivers[j])]
        return np.array(joined, int).reshape(-1, 2).T

    def _at(self, rate: Any) -> tuple[Any, Any, Any, Any]:
        """Splits that may serve this rate, one in each row: their prefill and decode servers, and how they fare.

        They run from the fewest decode servers that keep up to the most, since a shorter step also shortens the wait.
        """
        p, d, search = self.p, self.d, self.search
        fewest = np.ceil(rate / np.minimum(d.rate, _BUSIEST * d.intake))
        most = (self.gpus - np.ceil(rate / (_BUSIEST * p.rate)) * p.size) // d.size
        shares = np.linspace(0, 1, _SPLITS if search.ttft < np.inf else 1)[:, None]
        decoders = fewest + np.round(shares * np.maximum(most - fewest, 0))
        prefillers = most_servers(self.gpus - decoders * d.size, p.size, self.node)
        prefillers = np.minimum(prefillers, np.ceil(decoders * d.intake / p.rate))  # more could not pass their KV on
        capacity = np.minimum(prefillers * p.rate, decoders * d.intake)
        stable = (rate <= _BUSIEST * capacity) & (decoders <= most_servers(self.gpus, d.size, self.node))
        step = self._steps[np.searchsorted(self._shares, 2 * self.j + np.minimum(rate / decoders / d.rate, 1))]
        pair = Pair(self.ttft, p.prefill, np.where(stable, capacity, np.inf), step, search.load, search.calibration)
        return prefillers, decoders, pair, np.where(stable, _ttft_loaded(pair, pair.concurrency(rate), rate), np.inf)

    def best_splits(self) -> Iterator[_Split]:
        """By bisection on the rate."""
        low, high = 0 * self.ceiling, self.ceiling
        for _ in range(_HALVINGS):
            rate = (low + high) / 2
            holds = self._at(rate)[-1].min(0) < self.search.ttft
            low, high = np.where(holds, rate, low), np.where(holds, high, rate)
        prefillers, decoders, pair, ttfts = self._at(np.where(low > 0, low, high))
        for n, row in enumerate(ttfts.argmin(0).tolist()):
            prefill = Side(self.senders[self.i[n]], int(prefillers[row, n]))
            decode = Side(self.receivers[self.j[n]], int(decoders[row, n]))
            on_this_link = (gpus_of([prefill, decode]) > self.node) == (self.gpus > self.node)
            if low[n] and on_this_link:
                yield _Split(prefill, decode, low[n], self.ttft[n], pair.capacity[row, n], pair.step[row, n])


def _decode_rates(server: Rated, search: Search) -> Any:
    """Requests a second with up to 1, 2, 3... on each rank, as far as the TPOT limit allows."""
    pair: Any = Pair(0, 0, 0, server.steps, search.load, search.calibration)
    return np.maximum.accumulate(pair.decode_rate(server.concurrency))[np.maximum.accumulate(pair.tpot) <= search.tpot]


def _ttft_loaded(pair: Any, concurrency: Any, rate: Any) -> Any:
    """By Little's law, a request takes concurrency / rate. What is beyond its unqueued time comes before decoding."""
    return pair.ttft_alone + np.maximum(concurrency / rate - pair.unqueued, 0)


def _loaded(split: _Split, search: Search) -> Choice | None:
    """A split with a whole number of clients, and the figures that `estimate` gives it."""
    receiver, copies = split.decode.candidate.decoder, split.decode.copies
    prefill = split.prefill.candidate.alone.first_token.prefill
    pair: Any = Pair(split.ttft, prefill, split.capacity, split.step, search.load, search.calibration)
    concurrency = max(int(pair.concurrency(split.rate)), 1)
    at_each_batch = pair._replace(step=receiver.steps)
    rates = at_each_batch.rate(concurrency)
    keeps_up = at_each_batch.decode_rate(copies * receiver.concurrency) >= rates
    batch = int(np.argmax(keeps_up))
    pair, rate = pair._replace(step=receiver.steps[batch]), rates[batch]
    ttft_loaded = _ttft_loaded(pair, concurrency, rate)
    idle_ranks = receiver.server.view.shares_experts and concurrency < copies * receiver.concurrency[batch]
    if idle_ranks or not keeps_up[batch] or pair.tpot > search.tpot or ttft_loaded > search.ttft:
        return None
    throughput = rate * search.load.output_tokens
    return Choice((split.prefill, split.decode), concurrency, batch + 1, split.ttft, ttft_loaded, pair.tpot, throughput)


def choices_of(candidates: list[Candidate], search: Search) -> list[Choice]:
    """Aggregated and disaggregated, best first."""
    found: list[Choice] = []
    if "aggregated" not in search.exclude:
        found += aggregated(progress(candidates, "Estimating each layout"), search)
    if "disaggregated" not in search.exclude:
        found += disaggregated(candidates, candidates, search)
    return sorted(found, key=lambda choice: (-choice.score, choice.gpus))
