"""All that a request passes through: one kind of server or a prefill and a decode kind, a tier, and their links."""

from typing import NamedTuple

import numpy as np

from .._core.terms import plain
from ..engines.pool import Pool
from ..formulas.collectives import transfer_link
from ..formulas.hierarchy.tiers import fetched, whole_request
from ..specs.hardware_views import TierView
from .histogram import Array
from .prefix_cache import PrefixCache
from .server import Server
from .step_table import Requests, StepTable
from .step_time import copy_time

_LONG = 2**20  # tokens, beyond every window


class Copies(NamedTuple):
    """Copies of KV, which run beside the GPUs' steps, with one at a time on each of `channels`."""

    times: Array  # for each class of prompt
    occupied: Array  # how long each keeps a channel, at the end of the link that has least to spare
    channels: int


class Cluster(NamedTuple):
    prefill: Server
    decode: Server  # the same, unless disaggregated
    tier: TierView | None  # that keeps the prefixes which the GPUs evict
    acceptance_length: float
    handling: float  # seconds for each token of a prompt, besides its tokenising

    @property
    def disaggregated(self) -> bool:
        return self.prefill is not self.decode

    @property
    def pool(self) -> Pool:
        """The one in which prompts look for their prefixes."""
        return self.prefill.startup.likely.pool

    def tables(self, requests: Requests, held: float | None = None) -> list[StepTable]:
        """One for each kind of server, prefill first."""
        servers, held = ((self.prefill, self.decode), None) if self.disaggregated else ((self.decode,), held)
        return [StepTable(server, requests, self.acceptance_length, held, self.handling) for server in servers]

    def restores(self, tokens: Array) -> Copies:
        assert self.tier
        view = self.prefill.view
        times = np.where(
            tokens > 0, plain(copy_time(fetched(view, self.tier, tokens).floor, self.prefill.calibration)), 0
        )
        return Copies(times, times, view.dp)

    def transfers(self, prompts: Array) -> Copies:
        source, target = self.prefill, self.decode
        bandwidth = transfer_link(source.view, target.view)[1].bandwidth
        send, receive = (
            plain(time(prompts, bandwidth)) + 0 * prompts for time in (source.send_time, target.receive_time)
        )
        ends = (Copies(np.maximum(send, receive), own, end.view.dp) for own, end in ((send, source), (receive, target)))
        return max(ends, key=lambda end: end.occupied.sum() / end.channels)

    def tier_share(self, length: int) -> float:
        """What a prefix of this length takes of a DP rank's part of the tier."""
        assert self.tier
        view = self.prefill.view
        return float(plain(whole_request(view, length) * view.dp / self.tier.capacity_of(view)))

    def contexts_cached(self, length: int) -> tuple[float, float]:
        """How many a DP rank's GPUs keep, and how many they do with the tier, which also has what the GPUs have."""
        on_gpus = 1 / float(self.pool.share(length))
        return on_gpus, max(on_gpus, 1 / self.tier_share(length)) if self.tier else on_gpus

    def caches(self, length: int, grain: float, ranks: int = 1) -> list[PrefixCache]:
        """Those of the GPUs and of any tier, as large as `ranks` have together, for prompts of about this length."""
        shares = [(self.pool.token_share, float(self.pool.share(length)))]
        if self.tier:
            shares.append(((self.tier_share(2 * _LONG) - self.tier_share(_LONG)) / _LONG, self.tier_share(length)))
        return [
            PrefixCache(each / ranks, max(whole - each * length, 1e-12) / ranks if self.pool.checkpoints else 0, grain)
            for each, whole in shares
        ]
