"""The buffers of vLLM's experts, which depend on how DP ranks pass tokens to them: `--all2all-backend`.

    default                 every GPU gathers every rank's batch, and keeps a row for each expert that a token picks
    deepep_high_throughput  a GPU keeps rows only for its own experts, so the profiling pass's routing decides
    deepep_low_latency      every expert has room for every token of a batch

Source: `workspace_shapes` in `fused_moe/experts/` and `device_communicators/all2all.py` of 0.14 to 0.36, and DeepEP's
`LowLatencyLayout`.
"""

from typing import NamedTuple

from ..._core.dimensions import TOKEN, Bytes, Constant, Count, Tokens
from ..._core.terms import formula, maximum, minimum, plain
from ...formulas.kv_cache import NO_BYTES
from ...specs.view import View
from ..checkpoint import hosts
from .versions import Rules

HIGH_THROUGHPUT, LOW_LATENCY = "deepep_high_throughput", "deepep_low_latency"
ALL_TO_ALL = ("allgather_reducescatter", HIGH_THROUGHPUT, LOW_LATENCY)
LOW_LATENCY_TOKENS = 256  # its default batch from 0.20, and before that the chunk that its experts took

_CHUNK = Constant(16384, "token")
_VALUE = Constant(2, "B")
_IN_AND_OUT = Constant(4, "B")  # a 16-bit buffer in, and one out
_FLASHINFER_ROUTED = Constant(3.5, "B")  # on Blackwell, with the gathered batch
_LOW_LATENCY_SLOT = Constant(8, "B")  # to send and to receive, both double-buffered
_DEEPEP_BUFFER = Constant(2**30, "B")  # VLLM_DEEPEP_BUFFER_SIZE_MB
_MOST_DOUBT = 3 * 2**30  # logs of the default all-to-all took up to 3.9 GiB more than the estimate


class ExpertBuffers(NamedTuple):
    """On one GPU. `fewer` and `more` are the bytes by which a server may differ."""

    workspace: Bytes = NO_BYTES  # kept, and shared with attention
    in_layer: Bytes = NO_BYTES  # allocated for each call
    all_to_all: Bytes = NO_BYTES  # outside torch
    fewer: float = 0
    more: float = 0


@formula
def _expert_buffers(gathered_tokens: Tokens, active_experts: Count, hidden: Count, per_value: Bytes) -> Bytes:
    return gathered_tokens / TOKEN * active_experts * hidden * per_value


@formula
def _others_batches(tokens: Tokens, ranks: Count, hidden: Count) -> Bytes:
    return tokens / TOKEN * (ranks - 1) * hidden * _IN_AND_OUT


@formula
def _room_in_every_expert(tokens: Tokens, experts: Count, width: Count, per_value: Bytes) -> Bytes:
    return tokens / TOKEN * experts * width * per_value


def expert_buffers(view: View, rules: Rules, tokens: Tokens, backend: str | None, largest_graph: int) -> ExpertBuffers:
    if not view.experts:
        return ExpertBuffers()
    experts, is_shared = view.experts[0], view.untraced().shares_experts
    hidden = experts.input_width(view.hidden)
    if backend == LOW_LATENCY:
        tokens, slots = tokens if rules.minor >= 20 else LOW_LATENCY_TOKENS * TOKEN, view.expert_slots(experts)
        rows = _room_in_every_expert(tokens, slots, maximum(hidden, 2 * experts.width) + experts.width, _VALUE)
        heap = _room_in_every_expert(tokens, slots, hidden, _LOW_LATENCY_SLOT)
        return ExpertBuffers(rows, NO_BYTES, _DEEPEP_BUFFER + heap, more=_MOST_DOUBT)

    def routed(gathered: Tokens, per_value: Bytes = _IN_AND_OUT) -> Bytes:
        if rules.minor < 18:  # experts took a chunk at a time, and from 0.12 DP ranks with EP reserved a whole one
            gathered = _CHUNK if rules.minor >= 12 and view.ep and is_shared else minimum(gathered, _CHUNK)
        return _expert_buffers(gathered, experts.active, hidden, per_value)

    if backend == HIGH_THROUGHPUT:  # midway between an even spread, and every token's experts on one GPU
        even, skewed = routed(tokens), routed(tokens * view.ranks)
        doubt, links = plain(skewed - even) / 2, 1 if hosts(view.untraced()) == 1 else 2
        return ExpertBuffers((even + skewed) / 2, NO_BYTES, links * _DEEPEP_BUFFER, doubt, doubt)
    kept: Bytes = NO_BYTES
    if view.gpu.architecture == "blackwell":  # the largest graph keeps buffers of its own
        for_call = routed((tokens + largest_graph * TOKEN) * view.ranks, _FLASHINFER_ROUTED)
    else:
        rows, others = routed(tokens * view.ranks), _others_batches(tokens, view.ranks, hidden)
        kept, for_call = (rows, others) if rules.minor >= 11 else (NO_BYTES, rows + others)
    doubt = min(0.25 * plain(kept + for_call), _MOST_DOUBT) if is_shared else 0
    return ExpertBuffers(kept, for_call, more=doubt)
