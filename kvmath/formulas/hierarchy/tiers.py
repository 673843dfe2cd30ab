"""Moving KV between a GPU and a tier, or from one deployment to another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._core.arguments import Counts, Measure, counts, magnitude
from ..._core.calls import Call
from ..._core.dimensions import Bytes, BytesPerSecond, Count, Seconds, Tokens
from ..._core.records import Field, Ints, Measured, inputs_text
from ..._core.terms import called, floor_div, formula, named, plain, stated
from ...specs.deployment import Deployment, check_same_cache, label, layout_text
from ...specs.hardware_views import TierView
from ...specs.loading import Source, load_tier
from ...specs.spec import assumptions
from ...specs.tier import Tier
from ...specs.view import View, view_of
from ..batch import NO_TOKENS
from ..collectives import transfer_link
from ..kv_cache import shard, sizes, unsharded_caches
from ..records import DeploymentRecord, Op, beyond_limit
from ..roofline import Transfer, tier_bandwidth, transfer_floor
from ..step import prefill_pass
from .lookups import RATES, streamed


@formula
def break_even(bytes: Bytes, recompute: Seconds) -> BytesPerSecond:
    return bytes / recompute


@formula
def prefixes_held(capacity: Bytes, prefix: Bytes) -> Count:
    return floor_div(capacity, prefix)


def whole_request(view: View, tokens: Tokens) -> Bytes:
    """One copy of a request's cache, however many the GPUs hold."""
    return sizes(unsharded_caches(view), tokens).total


def fetched(view: View, tier: TierView, tokens: Tokens) -> Transfer:
    """A prefix from a tier in one transfer, with every GPU fetching its own shard."""
    size = shard(view, tokens).total
    return Transfer(size, named("fetch", "s", streamed(tier.latency, size, tier_bandwidth(tier, view.gpus))))


def received(*, view: View, tokens: Tokens, bandwidth_per_gpu: BytesPerSecond) -> Transfer:
    """One request's cache, at each GPU that takes it in."""
    size = shard(view, tokens).total
    return Transfer(size, transfer_floor(size, bandwidth_per_gpu))


def sent_per_gpu(source: View, target: View, tokens: Tokens) -> Bytes:
    """The least that each sending GPU puts out: one copy of the cache, shared among a DP rank's GPUs."""
    return whole_request(target, tokens) / (source.tp * source.pp * source.pcp)


class _Restored(NamedTuple):
    bytes: Bytes
    fetch: Seconds
    recompute: Seconds
    break_even: BytesPerSecond
    prefixes_held: Count
    tokens_held: Tokens


class Restore(DeploymentRecord):
    """Fetching one cached prefix from a tier, against computing it again. Both are floors."""

    __slots__ = ()

    bytes = Measured("B", "per GPU")
    fetch = Measured("s", "floor")
    recompute = Measured("s", "floor")
    break_even = Measured("B/s", "per GPU, at which the two are equal, latency aside")
    prefixes_held = Field[Ints]("of this length, or as many rollouts, fit in the tier", kind=int, explained=True)
    tokens_held = Field[Ints]("in those prefixes", kind=int)

    def _title(self) -> str:
        source = self._call.specs["tier"].spec.name or "a tier"
        return f"Restoring from {source} to {label(self._view.deployment)}: {inputs_text(self._call.numbers)}"

    def _notes(self) -> Iterator[str]:
        gpu, tier = self._view.gpu.spec, self._call.specs["tier"].spec
        yield from beyond_limit(self._view.model, self._call.numbers["tokens"])
        if tier.level == "G2" and gpu.host_bandwidth is not None and tier.bandwidth_per_gpu > gpu.host_bandwidth:
            yield f"The tier is taken at its own rate, though the host link of {gpu.name} is {gpu.host_bandwidth}."
        yield from assumptions(tier, "capacity", "capacity_per_host", *RATES)


def restore(deployment: Deployment, tier: Tier | Source, *, tokens: Counts) -> Restore:
    """Fetch a prefix of `tokens` from a tier in one transfer, or prefill it again: the floor of each.

    Every GPU fetches its own shard. The tier keeps one copy of the cache, however many the GPUs hold.

    >>> from kvmath import Deployment
    >>> restore(Deployment("llama-3.1-8b", "h100"), "host-pcie5", tokens="32K").fetch
    67.1 ms
    """
    specs = {"view": view_of(deployment), "tier": TierView.of(load_tier(tier))}
    return Restore(Call(_restore, specs, {"tokens": counts("tokens", tokens)}))


def _restore(*, view: View, tier: TierView, tokens: Tokens) -> _Restored:
    fetch = fetched(view, tier, tokens)
    recompute = stated("recompute", "s", prefill_pass(view, tokens, NO_TOKENS).floor)
    prefixes = prefixes_held(tier.capacity_of(view), whole_request(view, tokens))
    return _Restored(
        bytes=fetch.bytes,
        fetch=fetch.floor,
        recompute=recompute,
        break_even=break_even(fetch.bytes, recompute),
        prefixes_held=prefixes,
        tokens_held=prefixes * tokens,
    )


def kv_transfer(
    source: Deployment, target: Deployment, *, tokens: Counts, bandwidth_per_gpu: Measure | None = None
) -> Op:
    """Move one request's cache from a prefill deployment to a decode one: what each receiving GPU takes in.

    The default bandwidth is the scale-up link if both fit in one node, and else the network.

    >>> from kvmath import Deployment
    >>> llama = Deployment("llama-3.1-70b", "h100", tp=4)
    >>> kv_transfer(llama, llama, tokens="32K", bandwidth_per_gpu="50 GB/s").floor
    53.7 ms
    """
    sender, receiver = view_of(source), view_of(target)
    check_same_cache(source, target, "source and target")
    numbers, notes = {"tokens": counts("tokens", tokens)}, []
    if bandwidth_per_gpu is None:
        gpu, link = transfer_link(sender, receiver)
        call, notes = Call(_passed, {"sender": sender, "view": receiver}, numbers), assumptions(gpu.spec, link.field)
    else:
        numbers["bandwidth_per_gpu"] = magnitude("bandwidth_per_gpu", bandwidth_per_gpu, "B/s")
        call = Call(received, {"view": receiver}, numbers)
    sent, taken_in = sent_per_gpu(sender, receiver, numbers["tokens"]), shard(receiver, numbers["tokens"]).total
    if np.any(plain(sent) > 1.01 * taken_in):
        notes.append("Fewer GPUs send than receive, so at the same rate the senders take longer than this.")
    title = f"KV transfer from {layout_text(source)} to {layout_text(target)}, for each receiving GPU"
    return Op(call, title, [*beyond_limit(receiver.model, numbers["tokens"]), *notes])


def _passed(*, sender: View, view: View, tokens: Tokens) -> Transfer:
    bandwidth = called("bandwidth_per_gpu", "B/s", transfer_link(sender, view)[1].bandwidth)
    return received(view=view, tokens=tokens, bandwidth_per_gpu=bandwidth)
