"""Processing in memory: hot KV is attended over inside the stacks, and only the rest crosses the bus."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

from ..._core.arguments import Counts, counts
from ..._core.calls import Call
from ..._core.dimensions import (
    TOKEN,
    Bytes,
    BytesPerSecond,
    Constant,
    Count,
    Flops,
    FlopsPerByte,
    JoulesPerByte,
    JoulesPerToken,
    Seconds,
    Tokens,
)
from ..._core.errors import KvmathError
from ..._core.records import Field, Floats, Measured, inputs_text
from ..._core.terms import (
    floor_div,
    formula,
    if_at_most,
    maximum,
    minimum,
    named,
    plain,
    ratio,
    smallest_of,
    stated,
    total,
)
from ...specs.deployment import Deployment, label
from ...specs.hardware_views import StackView
from ...specs.placement import Pim
from ...specs.view import View, view_of
from ..attention import Reading, reading, summed
from ..batch import Batch
from ..kv_cache import NO_BYTES, Sizes, layer_caches, sizes
from ..memory import if_known
from ..records import DeploymentRecord, beyond_limit, pim_notes
from ..roofline import Work, transfer_floor
from ..step import decode_pass
from .placement import Hbm, placement_of


@formula
def _layer_memory(stacks: Count, layers: Count, layer_size: Bytes) -> Bytes:
    return stacks * layers * layer_size


@formula
def _less_copies(pim_layers: Bytes, replicated_share: Count, copies: Count) -> Bytes:
    return pim_layers / (1 + replicated_share * (copies - 1))


@formula
def _share_held(memory: Bytes, kv: Bytes) -> Count:
    return minimum(1, ratio(memory, kv))


@formula
def _balanced(all_on_gpu: Seconds, all_in_stacks: Seconds) -> Count:
    return all_on_gpu / (all_on_gpu + all_in_stacks)


@formula
def _spilled(dense: Bytes, kv: Bytes, cold_ratio: Count) -> Count:
    """The share that only the PIM layers have room for. Where the weights alone do not fit, memory decides nothing."""
    return if_at_most(dense, NO_BYTES, 0, maximum(1 - ratio(dense, cold_ratio * kv), 0))


@formula
def _hot_share(wanted: Count, least: Count, most: Count) -> Count:
    return minimum(maximum(wanted, least), most)


@formula
def _migrated(migrated_share: Count, kv: Bytes, cold_ratio: Count) -> Bytes:
    """A block passes through the logic die, which quantises it: at its hot width one way, and its cold the other."""
    return migrated_share * kv * (1 + cold_ratio)


@formula
def _bus_bytes(hot_share: Count, kv_read: Bytes, queries_and_results: Bytes) -> Bytes:
    return (1 - hot_share) * kv_read + queries_and_results


@formula
def _in_stack_floor(kv_read: Bytes, flops: Flops, flops_per_byte: FlopsPerByte, bandwidth: BytesPerSecond) -> Seconds:
    return maximum(kv_read, flops / flops_per_byte) / bandwidth


@formula
def _side_by_side(on_gpu: Seconds, in_stacks: Seconds) -> Seconds:
    return maximum(on_gpu, in_stacks)


@formula
def _requests_with_spill(dense: Bytes, pim_memory: Bytes, kv: Bytes, other: Bytes, cold_ratio: Count) -> Count:
    """KV fills the PIM layers, and what is left of it goes to the capacity layers, quantised."""
    return floor_div(dense + pim_memory * cold_ratio, other + kv * cold_ratio)


@formula
def energy(
    bus: Bytes, bus_energy: JoulesPerByte, in_stack: Bytes, pim_energy: JoulesPerByte, tokens: Tokens
) -> JoulesPerToken:
    return (bus * bus_energy + in_stack * pim_energy) / tokens


class _AllHot(NamedTuple):
    """What the stacks would do if they held the whole cache. Each figure falls with the hot share."""

    floor: Seconds
    reading: Seconds
    migrated: Bytes
    migration: Seconds


class InStacks(Hbm):
    stack: StackView

    def __init__(self, view: View, spec: Pim) -> None:
        super().__init__(view)
        self.spec, self.stack = spec, StackView.of(spec.stack)
        self.stacks = spec.sites or self.stack.stacks
        layers = _layer_memory(self.stacks, self.stack.pim_layers, self.stack.pim_layer_size)
        if spec.copies > 1:
            layers = _less_copies(named("pim_layers", "B", layers), spec.replicated_share, spec.copies)
        self.pim_memory = named("pim_memory", "B", layers)
        hot_bits = 8 * plain(view.kv.width)
        self.cold_ratio = min(1, (self.stack.cold_bits or hot_bits) / hot_bits)

    @property
    def memory(self) -> Bytes:
        """A stack's capacity layers take the place of the GPU's own memory."""
        if self.stack.capacity_layers:
            return _layer_memory(self.stack.stacks, self.stack.capacity_layers, self.stack.capacity_layer_size)
        return super().memory

    def with_own_memory(self, budget: Bytes) -> Bytes:
        return budget + self.pim_memory

    def attention(self, work: Work, read: Reading, batch: Batch, overhead: Bytes) -> Work:
        """Only decode runs in the stacks: prefill stays on the GPU."""
        if not batch.decodes:
            return work
        view, decoding = self.view, read
        held = [sizes(layer_caches(view), s.end, s.resident, view.dcp) for s in batch.decodes]
        kv = named("kv", "B", total([size.attention for size in held]))
        if batch.prefills:
            attending = [item for item in layer_caches(view).caches if item.cache.part == "attention"]
            decoding = summed([reading(view, item, segment) for segment in batch.decodes for item in attending])
        all_hot = self._all_hot(decoding, kv)

        most = named("most", "", _share_held(self.pim_memory, kv / view.pp))
        least: Count = 0
        wanted: Count | None = self.spec.hot_share
        if wanted is None:
            on_gpu = Work(decoding.flops, work.peak, decoding.kv_read, work.bandwidth, work.dtype).floor
            wanted = _balanced(named("all_on_gpu", "s", on_gpu), all_hot.floor)
            if budgets := if_known(lambda: self.budgets(overhead)):
                others = total([size.total - size.attention for size in held]) / view.pp
                dense = stated("dense", "B", smallest_of("kv_budget", "B", budgets) - others)
                least = named("least", "", _spilled(dense, kv / view.pp, self.cold_ratio))
        return PimWork(_hot_share(wanted, least, most), all_hot, work, read, decoding)

    def _all_hot(self, read: Reading, kv: Bytes) -> _AllHot:
        """The logic die moves blocks while the banks attend."""
        stack, share = self.stack, self.spec.migrated_share
        bandwidth = self.stacks * stack.internal_bandwidth
        floor = _in_stack_floor(read.kv_read, read.flops, stack.flops_per_byte, bandwidth)
        migrated: Bytes = NO_BYTES
        migration: Seconds = Constant(0, "s")
        if share:
            migrated = _migrated(share, kv, self.cold_ratio)
            migration = named("migrating_all", "s", transfer_floor(migrated, self.stacks * stack.dma_bandwidth))
            floor = maximum(floor, migration)
        return _AllHot(named("all_in_stacks", "s", floor), read.kv_read / bandwidth, migrated, migration)

    def notes(self) -> Iterator[str]:
        spec = self.spec
        if spec.sites:
            left = self.view.gpu.spec.bandwidth
            yield f"Assumed: PIM takes {spec.sites} of the GPU's {self.stack.stacks} stacks, leaving it {left}."
        if spec.migrated_share:
            yield f"Assumed: {100 * spec.migrated_share:g}% of the hot KV changes layers in each step."
        if spec.replicated_share and spec.copies > 1:
            yield f"Assumed: {100 * spec.replicated_share:g}% of the hot KV has {spec.copies} copies."
        if spec.hot_share:
            yield "The hot share is no more than the PIM layers hold, whatever hot_share says."
        yield from pim_notes(self.stack)

    def _requests_held(self, budget: Bytes, request: Sizes) -> Count:
        return if_at_most(budget, 0, 0, self._beside_weights(budget, request))

    def _beside_weights(self, dense: Bytes, request: Sizes) -> Count:
        """How many requests fit in the PIM layers and in `dense` bytes beside them. Only attention's KV can be hot."""
        share, cold_ratio = self.spec.hot_share, self.cold_ratio
        kv, other = request.attention, request.indexer + request.state
        has_other = request.indexer is not NO_BYTES or request.state is not NO_BYTES
        if kv is NO_BYTES:
            return floor_div(dense, other)
        if share is None:
            held = _requests_with_spill(dense, self.pim_memory, kv, other, cold_ratio)
            return minimum(held, floor_div(dense, other)) if has_other else held
        limits = [floor_div(self.pim_memory, share * kv)] if share else []
        if has_other or share < 1:
            limits.append(floor_div(dense, other + (1 - share) * cold_ratio * kv))
        return minimum(limits[0], limits[-1])


class PimWork(Work):
    """Attention shared between the stacks and the GPU, which work at the same time. `bytes` cross the bus."""

    __slots__ = ("all_hot", "hot_share", "in_stack_bytes", "in_stacks", "on_gpu")

    def __init__(self, hot_share: Count, all_hot: _AllHot, whole: Work, read: Reading, decoding: Reading) -> None:
        bus = _bus_bytes(hot_share, decoding.kv_read, read.queries_and_outputs)
        flops = (1 - hot_share) * decoding.flops
        if decoding is not read:  # the step has prefill too
            bus, flops = bus + read.kv_read - decoding.kv_read, flops + read.flops - decoding.flops
        self.hot_share, self.in_stack_bytes = hot_share, hot_share * decoding.kv_read
        self.all_hot, self.in_stacks = all_hot, named("in_stacks", "s", hot_share * all_hot.floor)
        self.on_gpu = Work(flops, whole.peak, bus, whole.bandwidth, whole.dtype)
        self.flops, self.bytes, self.dtype = whole.flops, bus, whole.dtype
        self.peak, self.bandwidth = whole.peak, whole.bandwidth
        self.floor = named("floor", "s", _side_by_side(named("on_gpu", "s", self.on_gpu.floor), self.in_stacks))

    @property
    def compute_time(self) -> Seconds:
        return maximum(self.on_gpu.compute_time, self.in_stacks)

    @property
    def memory_time(self) -> Seconds:
        return maximum(self.on_gpu.memory_time, self.hot_share * self.all_hot.reading)


class _Split(NamedTuple):
    hot_share: Count
    in_stack_bytes: Bytes
    bus_bytes: Bytes
    floor: Seconds
    migration: Seconds
    energy: JoulesPerToken
    energy_without_pim: JoulesPerToken


class PimAttention(DeploymentRecord):
    """One decode step's attention under PIM. Energy is memory's alone, and migration is charged as bus reads."""

    __slots__ = ()

    hot_share = Field[Floats]("of the KV is on PIM layers", kind=float, explained=True)
    in_stack_bytes = Measured("B", "read inside the stacks, per GPU")
    bus_bytes = Measured("B", "cross the bus, per GPU")
    floor = Measured("s")
    migration = Measured("s", "to move blocks between layers, while the stacks attend")
    energy = Measured("J/token", "to read memory, on all GPUs")
    energy_without_pim = Measured("J/token", "if every byte crossed the bus")

    def _title(self) -> str:
        return f"Decode attention of {label(self._view.deployment)}: {inputs_text(self._call.numbers)}"

    def _notes(self) -> Iterator[str]:
        yield from beyond_limit(self._view.model, self._call.numbers["context"])
        yield from placement_of(self._view).notes()


def pim_attention(deployment: Deployment, *, context: Counts, batch: Counts = 1) -> PimAttention:
    """The hot share, bytes, floor and read energy of decode attention, for a deployment with a `Pim` placement.

        hot_share = all_on_gpu / (all_on_gpu + all_in_stacks)

    where each is the time for the whole cache. It is no more than the PIM layers hold, and no less than the other
    memory cannot.

    >>> from kvmath import Deployment, Pim
    >>> llama = Deployment("llama-3.1-8b", "h100", kv_placement=Pim("tokenstack"))
    >>> pim_attention(llama, context="32K", batch=10).hot_share
    0.5
    """
    numbers = {"context": counts("context", context), "batch": counts("batch", batch)}
    return PimAttention(Call(_split, {"view": view_of(deployment)}, numbers))


def _stack(view: View) -> StackView:
    if not (stack := placement_of(view).stack):
        raise KvmathError("needs a deployment with kv_placement=Pim(stack), such as Pim('tokenstack')")
    return stack


def _split(*, view: View, context: Tokens, batch: Count) -> _Split:
    stack, step = _stack(view), decode_pass(view, context, batch)
    work = cast(PimWork, step.on_gpu["attention"])
    tokens = step.batch.decodes[0].requests * TOKEN / (view.tp * view.pcp)  # for each GPU's worth of reads
    migrated, migration = work.hot_share * work.all_hot.migrated, work.hot_share * work.all_hot.migration
    with_pim = energy(work.bytes + migrated, stack.bus_read_energy, work.in_stack_bytes, stack.pim_read_energy, tokens)
    without = energy(work.bytes, stack.bus_read_energy, work.in_stack_bytes, stack.bus_read_energy, tokens)
    without = named("energy_without_pim", "J/token", without)
    return _Split(work.hot_share, work.in_stack_bytes, work.bytes, work.floor, migration, with_pim, without)
