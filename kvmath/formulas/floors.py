"""The floors of a decode step and of a prefill, as a caller asks for them and reads them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

from .._core.arguments import Counts, counts
from .._core.calls import BLOCK, Call, as_step
from .._core.dimensions import Count
from .._core.export import jsonable
from .._core.records import Field, Measured, Words, inputs_text
from .._core.tables import Table, Tabular, tables_of
from .._core.terms import Term, add_up, as_term, folded, named, plain, total
from ..specs.deployment import Deployment, label
from ..specs.view import view_of
from .attention import reading
from .kv_cache import layer_caches
from .memory import MemoryBudget, if_known
from .records import DeploymentRecord, Op, beyond_limit
from .roofline import MULTIPLY_ADD, transfer_floor
from .step import Forward, decode_pass, on_grid, pass_assumptions, prefill_pass

_GRID_BLOCK = 2**17  # a grid makes few whole temporaries, and each block repeats the work on its axes


def _summary(work: Forward) -> list[Count]:
    """The pass as one roofline, as on a whiteboard: its bytes, its FLOPs, and the time that each would take alone."""
    ops, batch, view = work.on_gpu, work.batch, work.view
    of_cache: list[str] = [name for name in ("attention", "indexer", "state") if name in ops]

    def sum_of(name: str, field: str, names: list[str]) -> Count:
        return folded(name, "B" if field == "bytes" else "FLOP", total([getattr(ops[op], field) for op in names]))

    sizes = {"weights": sum_of("weights", "bytes", [name for name in ops if name not in of_cache])}
    if of_cache:
        sizes["kv"] = sum_of("kv", "bytes", of_cache)
    caches = layer_caches(view).caches
    if caches and not batch.decodes:  # a prompt's queries and outputs can outweigh its cache
        moved = total([reading(view, held, part).queries_and_outputs for part in batch.segments for held in caches])
        sizes |= {"kv": folded("kv", "B", sizes["kv"] - moved), "activations": folded("activations", "B", moved)}
    size = named("bytes", "B", add_up("bytes", "B", sizes))

    # A prompt's head sees its last token alone, so it stands apart from what every token is multiplied by.
    apart = [name for name in ("drafter", *(() if batch.decodes else ("lm_head",))) if name in ops]
    tokens = folded("tokens", "token", batch.tokens)
    matmuls = total([op.flops for name, op in ops.items() if name not in of_cache + apart])
    terms = [MULTIPLY_ADD * folded("parameters", "", matmuls / tokens / MULTIPLY_ADD) * tokens]
    terms += [sum_of("attention", "flops", of_cache)] if of_cache else []
    flops = named("flops", "FLOP", total(terms + [sum_of(name, "flops", [name]) for name in apart]))
    peak = max((op.peak for op in ops.values()), key=plain)
    memory_time = named("memory_time", "s", transfer_floor(size, work.view.gpu.bandwidth))
    return [size, memory_time, flops, named("compute_time", "s", flops / peak)]


class _OpTable(Tabular, Mapping[str, Op]):
    """A step's ops by name, which print a row each."""

    def __init__(self, ops: dict[str, Op], scope: str) -> None:
        self._ops, self._scope = ops, scope

    def __getitem__(self, name: str) -> Op:
        return self._ops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ops)

    def __len__(self) -> int:
        return len(self._ops)

    def _tables(self) -> list[Table]:
        rows = [(name, op.floor, op.flops, op.bytes, op.intensity, op.bound, op.dtype) for name, op in self.items()]
        header = "op", "floor", f"flops {self._scope}", f"bytes {self._scope}", "intensity", "bound", "dtype"
        return [Table("", rows, header)]


class Step(DeploymentRecord):
    """Floors for one step, from datasheet peaks.

    `floor` is the largest of the on-GPU ops' sum and each transfer, which engines overlap; `serial` adds them. A
    prefill's floor also overlaps its PP stages. `bytes` is HBM traffic alone.

    An MoE's `floor` takes tokens to spread evenly over the experts. Real routing is skewed, so a server can beat it;
    `floor_low` holds for any routing. For a dense model the two are equal.
    """

    __slots__ = ()

    floor = Measured("s", "from datasheet peaks, with transfers overlapped")
    floor_low = Measured("s", "for any routing, even if all tokens pick the same experts", explained=False)
    serial = Measured("s", "floor with no overlap", explained=False)
    throughput = Measured("token/s", "at the floor, for the whole deployment")
    flops = Measured("FLOP", "per GPU", explained=False)
    bytes = Measured("B", "of HBM traffic per GPU", explained=False)
    intensity = Measured("FLOP/B", explained=False)
    bound = Field[Words]()

    @property
    def ops(self) -> Mapping[str, Op]:
        """Each op that the step has, summed over layers."""
        names = self._call.result.ops
        ops = {name: Op(self._call, f"{name} in {self._title()}", (), ("ops", name)) for name in names}
        return _OpTable(ops, "per GPU" if self._view.pp == 1 else "over all stages")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"ops": jsonable(self.ops)}

    @property
    def _decoding(self) -> bool:
        return self._call.kernel is decode_pass

    def _title(self) -> str:
        phase = "Decode" if self._decoding else "Prefill"
        return f"{phase} floor of {label(self._view.deployment)}: {inputs_text(self._call.numbers)}"

    def _sections(self, traced: Forward) -> Iterator[tuple[str, Term]]:
        for name, op in traced.ops.items():
            yield name, as_step(op.floor, "floor", "s")

    def _headline(self, traced: Forward) -> Iterator[Term]:
        return map(as_term, _summary(traced))

    def _printed(self) -> list[str]:
        return [name for name in self._fields() if name != "floor_low" or self._view.experts]

    def _remark(self, field: Field[Any]) -> str:
        if field.name == "floor" and self._view.experts:
            return f"{field.remark} and even routing"
        if self._view.pp == 1:
            return field.remark
        remark = field.remark.replace("per GPU", "over all stages")
        return remark.replace("the whole deployment", "one micro-batch") if self._decoding else remark

    def _tables(self) -> list[Table]:
        (fields,) = super()._tables()
        if self._call.shape:
            return [fields]
        (ops,) = tables_of(cast(_OpTable, self.ops))
        return [fields._replace(notes=()), ops._replace(notes=fields.notes)]

    def _notes(self) -> Iterator[str]:
        view, work, numbers = self._view, self._call.result, self._call.numbers
        context = numbers["context"] if self._decoding else numbers["tokens"] + numbers["cached"]
        yield from beyond_limit(view.model, context)
        held = None if self._call.shape else if_known(lambda: MemoryBudget(view, None, context).per_rank * view.dp)
        if held is not None and held < numbers["batch"]:
            yield "This load does not fit, even with no memory for an engine's overhead: see capacity."
        yield from self._savings_left_out(work)
        if view.pp > 1 and self._decoding:
            yield f"This is one micro-batch through every stage. Up to {view.pp} can be in flight at once."
        elif view.pp > 1:
            yield f"The floor has chunks of the prompt on all {view.pp} stages at once; the ops are summed over them."
        if view.draft_tokens and self._decoding:
            yield f"The step verifies {1 + view.draft_tokens} tokens a request; throughput counts one of them."
        yield from pass_assumptions(view, work)

    def _savings_left_out(self, work: Forward) -> Iterator[str]:
        view, exchanges = self._view, {exchange.name for exchange in work.exchanges}
        savings = {
            "skewed routing, which reads fewer experts than uniform routing": "experts" in work.on_gpu,
            "a dispatch in 4 bits or to fewer nodes": "expert_exchange" in exchanges and view.ep,
            "in-switch or quantised all-reduces, in place of 16-bit rings": "tp_all_reduce" in exchanges,
            "sparse attention's rows that stay in L2": any(held.cache.top_k for held in layer_caches(view).caches),
        }
        if found := [saving for saving, applies in savings.items() if applies]:
            yield f"Not counted, and could save time: {'; '.join(found)}."


def decode(deployment: Deployment, *, context: Counts, batch: Counts = 1) -> Step:
    """One decode step for `batch` requests on the whole deployment, each `context` tokens long with the new one.

        floor = sum over ops of max(flops / peak, bytes / bandwidth)

    At a small batch every op is memory-bound, so that is the bandwidth floor, (weights + KV) / bandwidth. Weights and
    cache are read once, embedding rows are looked up, and activations between matrices are taken to stay on chip.

    >>> from kvmath import Deployment
    >>> decode(Deployment("llama-3.1-8b", "h100"), context=1).floor
    4.48 ms

    Source: "How to Scale Your Model" (jax-ml.github.io/scaling-book), the chapter on inference.
    """
    numbers = {"context": counts("context", context), "batch": counts("batch", batch)}
    view = view_of(deployment)
    block = _GRID_BLOCK if on_grid(view, numbers["batch"], numbers["context"]) else BLOCK
    return Step(Call(decode_pass, {"view": view}, numbers, None, block))


def prefill(deployment: Deployment, *, tokens: Counts, cached: Counts = 0, batch: Counts = 1) -> Step:
    """The prefill of `tokens` new tokens after `cached` ones, for each of `batch` requests.

    Its floor is worked out as in `decode`. Attention is causal, and logits are computed for the last token only. For
    sparse MLA, where each query reads `top_k` rows and `dims` is a head's key and value together,

        attention's intensity = 2 x (heads / tp) x dims x top_k / (top_k x (row + 4 B) + (heads / tp) x dims x 2 B)

    TP divides the FLOPs but not the rows, so intensity falls. PCP divides the queries, so it does not.

    >>> from kvmath import Deployment
    >>> glm = Deployment("glm-5.3", "h200", ep=True, kv_dtype="fp8")
    >>> for layout in glm.replace(pcp=8), glm.replace(tp=8):
    ...     prefill(layout, tokens="2K", cached="64K").ops["attention"].intensity
    191 FLOP/B
    26 FLOP/B

    Source: vLLM's blog, "GLM-5.3 Optimizations, Part 2", October 2026.
    """
    numbers = {
        "tokens": counts("tokens", tokens),
        "cached": counts("cached", cached, least=0),
        "batch": counts("batch", batch),
    }
    return Step(Call(prefill_pass, {"view": view_of(deployment)}, numbers))
