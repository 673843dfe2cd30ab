"""What vLLM's profiling pass finds on a GPU besides weights and KV.

    overhead = peak_activation + workspace + runtime + link_buffers + graphs + repacking + margin

This is an estimate. The terms follow vLLM's source, and the constants were set from start-up logs. docs/validation.md
has the errors.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..._core.dimensions import TOKEN, Bytes, BytesPerToken, Constant, Count, Tokens
from ..._core.terms import add_up, by_degree, formula, if_at_most, largest_of, maximum, named, plain, solved
from ...formulas.kv_cache import NO_BYTES
from ...specs.hardware_views import GpuView
from ...specs.layers.attention import CompressedAttention, LatentAttention
from ...specs.view import View
from ..logs import GIB
from ..repacking import Tiles, repacking, repacking_uncertainty
from ..startup import BatchLimits
from .experts import HIGH_THROUGHPUT, expert_buffers
from .versions import Rules

_MIB = 2**20
_UNSORTED_LOGIT = Constant(14, "B")  # a logit, and the sampler's fp32 copies of it
_KEPT_HIDDEN = Constant(6, "B")  # for each token and hidden value: the pass's results, which outlive it
_LIVE_HIDDEN = Constant(14, "B")  # the same at a layer's peak
_LIVE_WIDTH = Constant(6, "B")  # an MLP's gate, up and their product
_INDEX_KEY = Constant(132, "B/token")
_UNPACKED_ROW = Constant(1152, "B/token")  # an fp8 MLA row in 16 bits
_SPLIT_TOKENS = 512  # that Triton's MLA kernel gives to one split
_FP32 = Constant(4, "B")
_ENCODER_PEAK = Constant(1.8 * GIB, "B")  # of a vision tower on its largest image
_FUSED_ALL_REDUCE = Constant(1.85 * GIB, "B")  # FlashInfer's buffers, with NCCL's
_GRAPH, _GRAPH_LAYER = Constant(10 * _MIB, "B"), Constant(0.3 * _MIB, "B")


class Profiling(NamedTuple):
    """How a release profiles."""

    per_logit: float = 38  # bytes: top-k and top-p sort every row of logits
    runtime: float = 0.1  # GiB outside torch, and later also what torch's allocator keeps
    link_buffers: float = 2.2  # GiB: NCCL's, since the baseline is taken before it starts
    fuses_all_reduce: bool = False
    reserves_split_logits: bool = False  # of Triton's MLA kernel
    largest_blackwell_graph: int = 512  # tokens
    long_sparse_factor: int = 5  # rows of sparse workspace for each token of a max_model_len above 256K
    sizes_after_warm_up: bool = False


_CHANGES: dict[int, dict[str, float]] = {
    11: {"link_buffers": 0.5},
    17: {"per_logit": _UNSORTED_LOGIT, "runtime": 0.25, "fuses_all_reduce": True},
    24: {"reserves_split_logits": True},
    27: {"runtime": 0.5},
    28: {"largest_blackwell_graph": 1024},
    29: {"per_logit": 8},  # the second model runner profiles no top-k, until 0.33
    33: {"per_logit": _UNSORTED_LOGIT, "long_sparse_factor": 2},
    34: {"sizes_after_warm_up": True},
}


@functools.cache
def _profiling(minor: int) -> Profiling:
    changes = {name: value for since in _CHANGES if minor >= since for name, value in _CHANGES[since].items()}
    return Profiling(**changes)  # type: ignore[arg-type]


def batch_limits(gpu: GpuView, rules: Rules) -> BatchLimits:
    memory = plain(gpu.memory)
    if memory < 70 * GIB or gpu.architecture == "ampere" or gpu.spec.system_memory:
        return BatchLimits(2048, 256)
    return BatchLimits(16384 if memory >= 160 * GIB and rules.larger_batches_on_large_gpus else 8192, 1024)


def _tiles(gpu: GpuView, rules: Rules) -> Tiles:
    if gpu.architecture == "hopper" and rules.minor >= 12:  # Triton's kernels took over from Marlin's
        return Tiles(inputs=128)
    wide_slices = rules.minor < 33 if gpu.vendor == "amd" else gpu.architecture == "blackwell" and rules.minor < 28
    return Tiles(width=256 if wide_slices else 128)


@formula
def _sampler(requests: Count, vocab: Count, per_logit: Bytes, tokens: Tokens, hidden: Count) -> Bytes:
    return requests * vocab * per_logit + tokens / TOKEN * hidden * _KEPT_HIDDEN


@formula
def _layer_activations(tokens: Tokens, hidden: Count, ffn: Count, tp: Count) -> Bytes:
    return tokens / TOKEN * (hidden * _LIVE_HIDDEN + ffn / tp * _LIVE_WIDTH)


@formula
def _gathered_rows(max_model_len: Tokens, factor: Count, row: BytesPerToken) -> Bytes:
    return max_model_len * factor * row


@formula
def _split_logits(requests: Count, heads: Count, tp: Count, splits: Count, kv_rank: Count) -> Bytes:
    return requests * heads / tp * splits * (kv_rank + 1) * _FP32


@formula
def _graphs(sizes: Count, layers: Count, attention_factor: Count) -> Bytes:
    return sizes * (_GRAPH + layers * _GRAPH_LAYER) * attention_factor


@formula
def _margin(before_baseline: Bytes, least_free: Bytes, memory: Bytes, utilization: Count) -> Bytes:
    """What must stay free, as far as the utilisation does not already leave it so."""
    return maximum(before_baseline + least_free - memory * (1 - utilization), 0)


class Profile:
    """One GPU's overhead, term by term. Choices of structure are made on `_plain`, which has no traced numbers."""

    def __init__(
        self, view: View, rules: Rules, limits: BatchLimits, max_model_len: Tokens, eager: bool, all_to_all: str | None
    ) -> None:
        self._view, self._plain, self._rules, self._how = view, view.untraced(), rules, _profiling(rules.minor)
        self._tokens, self._requests = Constant(limits.tokens, "token"), limits.requests
        self._length, self._eager = max_model_len, eager
        self._blackwell, self._on_tpu = view.gpu.architecture == "blackwell", view.gpu.architecture == "tpu"
        self._has_graphs = rules.graphs_come_out_of_kv and not (eager or self._on_tpu or all_to_all == HIGH_THROUGHPUT)

        self._experts = experts = expert_buffers(view, rules, self._tokens, all_to_all, self._largest_graph)
        workspaces = {"expert_buffers": experts.workspace, **self._attention_workspaces()}
        peak = self._peak_activation(experts.in_layer)
        self._parts = parts = {
            "peak_activation": peak,
            "workspace": largest_of("workspace", "B", workspaces),
            "runtime": Constant((self._how.runtime + (0.9 if view.gpu.vendor == "amd" else 0)) * GIB, "B"),
            "link_buffers": self._link_buffers() + experts.all_to_all if all_to_all else self._link_buffers(),
            "graphs": self._graphs(),
            "repacking": repacking(view, _tiles(view.gpu, rules)),
            "margin": self._margin(peak),
        }
        self.estimate = add_up("overhead", "B", parts)
        self.repacking = parts["repacking"]
        self.reserved_on_load = workspaces.get("unpacked_rows", NO_BYTES)  # so it counts in "Model loading took"

    def _peak_activation(self, experts: Bytes) -> Bytes:
        view, per_logit = self._view, Constant(self._how.per_logit, "B")
        widths = [group.mlp.width for group in view.groups if group.mlp and group.mlp.width is not None]
        ffn = max(widths, key=plain, default=0)
        residual = 4 * view.hidden if view.has(CompressedAttention) else view.hidden  # hyper-connections' streams
        layer = {"activations": _layer_activations(self._tokens, residual, ffn, view.tp), "experts": experts}
        peaks = {
            "sampler": _sampler(self._requests, view.vocab, per_logit, self._tokens, view.hidden),
            "layer": add_up("layer", "B", layer),
        }
        if view.has_towers:
            peaks["encoder"] = _ENCODER_PEAK
        return largest_of("peak_activation", "B", peaks)

    def _attention_workspaces(self) -> dict[str, Bytes]:
        view, length = self._view, self._length
        latent = next((mixer for mixer in view.mixers if isinstance(mixer, LatentAttention)), None)
        factor = if_at_most(length, Constant(2**18, "token"), 5, self._how.long_sparse_factor)
        if view.has(CompressedAttention):  # its indexer has a key for every 4 tokens
            return {"index_keys": _gathered_rows(length, 8 * factor / 4, _INDEX_KEY)}
        if self._plain.has_sparse_mla:
            if view.gpu.architecture == "hopper" and view.kv.name.startswith("fp8"):
                return {"unpacked_rows": _gathered_rows(length, factor, _UNPACKED_ROW)}
            return {"index_keys": _gathered_rows(length, 8 * factor, _INDEX_KEY)}
        on_triton = view.gpu.architecture in ("ampere", "ada", "blackwell-rtx")
        if latent and on_triton and self._how.reserves_split_logits:
            power_of_two = 2 ** np.ceil(np.log2(np.maximum(plain(length) // _SPLIT_TOKENS, 1)))
            splits = solved("splits", "", np.minimum(power_of_two, 2 * (view.gpu.spec.sms or 128)), length)
            return {"split_logits": _split_logits(self._requests, latent.heads, view.tp, splits, latent.kv_rank)}
        return {}

    def _link_buffers(self) -> Bytes:
        """Of collectives over NVLink or its like. Cards on PCIe show none."""
        view, how = self._view, self._how
        if view.gpu.link_bandwidth is None or self._on_tpu:
            return NO_BYTES
        usual = Constant(how.link_buffers * GIB, "B")
        fuses = how.fuses_all_reduce and view.gpu.architecture in ("hopper", "blackwell") and not self._eager
        sharing = view.expert_tp_groups if view.experts and self._rules.minor < 11 else view.pcp
        without_tp = by_degree(sharing, 1, lambda: NO_BYTES, lambda: usual)
        return by_degree(view.tp, 1, lambda: without_tp, lambda: _FUSED_ALL_REDUCE if fuses else usual)

    @property
    def _largest_graph(self) -> int:
        most = self._how.largest_blackwell_graph if self._blackwell else 512
        return min(2 * self._requests * (1 + self._view.draft_tokens), most, int(self._tokens)) * self._has_graphs

    def _graphs(self) -> Bytes:
        """vLLM captures 1, 2 and 4 tokens, every 8 to 256, and then every 16."""
        if not (largest := self._largest_graph):
            return NO_BYTES
        view = self._plain
        layers = named("stage_layers", "", sum(group.count for group in self._view.groups if group.mixer) / view.pp)
        if view.pp > 1:  # stages hold whole layers, so a formula in their number would move only this
            layers = solved("stage_layers", "", layers, layers)
        factor = 1.5 if view.has(LatentAttention) or self._is_sparse else 1
        if self._is_sparse and not self._how.sizes_after_warm_up:  # vLLM's estimate is a few times what these take
            factor = 4 if view.has(CompressedAttention) else 2.5
        return _graphs(3 + min(largest, 256) // 8 + max(largest - 256, 0) // 16, layers, factor)

    def _margin(self, peak_activation: Bytes) -> Bytes:
        view = self._view
        if not self._how.sizes_after_warm_up or self._on_tpu or view.kv_cache_memory is not None:
            return NO_BYTES
        least_free = maximum(0.75 * peak_activation, Constant((3 if view.gpu.vendor == "amd" else 1) * GIB, "B"))
        return _margin(self.before_baseline, least_free, view.gpu.memory, view.utilization)

    @property
    def before_baseline(self) -> Bytes:
        """What is taken before vLLM starts to count: the CUDA context, the communicators, and the system's share."""
        view, context = self._view, Constant(0.5 * GIB, "B")
        with_others = Constant((1 if view.gpu.link_bandwidth is None else 3) * GIB, "B")
        own: Bytes = by_degree(view.server_gpus, 1, lambda: context, lambda: with_others)
        return own if view.gpu.system_memory is None else own + view.gpu.system_memory

    @property
    def _is_sparse(self) -> bool:
        return self._plain.has_sparse_mla or self._plain.has(CompressedAttention)

    @functools.cached_property
    def ends(self) -> dict[str, Bytes]:
        """Any log may differ by 0.3 GiB and 10%. The range is wider where few logs were checked."""
        view, gpu, estimate = self._plain, self._plain.gpu, plain(self.estimate)
        fewer, more = repacking_uncertainty(view, _tiles(gpu, self._rules))
        usual = 0.3 * GIB + 0.1 * (estimate - plain(self.repacking)) + 0.25 * plain(self._parts["graphs"])
        if self._how.per_logit > _UNSORTED_LOGIT:  # some builds sample with FlashInfer, which does not sort
            fewer += min(self._requests * plain(view.vocab) * (self._how.per_logit - _UNSORTED_LOGIT), GIB)
        uncertainties = [more, self._experts.more]
        if self._is_sparse:
            uncertainties.append(2 * GIB)
        if view.has_towers:  # profiled on the largest video that their processor allows
            uncertainties.append(2.5 * GIB)
        if view.draft_tokens:
            uncertainties.append(0.5 * plain(self._parts["peak_activation"] + self._parts["graphs"]))
        if gpu.vendor != "nvidia" or gpu.spec.system_memory:
            uncertainties.append(3 * GIB)
        more = sum(uncertainty**2 for uncertainty in uncertainties) ** 0.5  # their causes are independent
        ends = {"best": maximum(estimate - usual - fewer - self._experts.fewer, 0), "worst": estimate + usual + more}
        return {end: solved(f"{end}_overhead", "B", size, self.estimate, self._view.gpus) for end, size in ends.items()}
