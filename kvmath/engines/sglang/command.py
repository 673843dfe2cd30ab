"""A deployment as an SGLang launch line."""

import math
from collections.abc import Iterator
from typing import Any

from ...specs.deployment import USUAL_UTILIZATION
from ...specs.view import View
from ..checkpoint import (
    FIRST_HOST,
    FLOATS,
    NNODES_NOTE,
    checkpoint_notes,
    checkpoint_of,
    hosts,
    placeholder,
    quantizes_on_load,
)
from ..lines import Line
from ..startup import Role
from .defaults import NEWEST, Release
from .flags import attention_ranks, draft_method, flags_of
from .reading import DIALECT
from .startup import needs_fp8_checkpoint
from .support import leaves_towers_out

_KV_DTYPES = {"auto": None, "fp32": None, "fp16": None, "fp8": "fp8_e4m3", "fp8_ds_mla": "fp8_e4m3"}


def serve_command(view: View, release: Release, role: Role | None) -> str:
    """SGLang's TP counts all the GPUs of a stage, those of its DP attention ranks among them."""
    ranks, lora, nodes = attention_ranks(view), view.deployment.lora, hosts(_one_server(view))
    cast = view.weight_dtype if quantizes_on_load(view) else ""
    sizes = {
        "tp_size": view.tp * ranks,
        "pp_size": view.pp,
        "attn_dp_size" if release >= NEWEST else "dp_size": ranks,
        **({} if view.experts else {"dp_size": _one_server(view).dp}),
        "ep_size": view.expert_gpus if view.ep else 1,
    }
    flags: dict[str, Any] = {"model_path": _fp8_checkpoint(view) or checkpoint_of(view)}
    flags |= {name: size for name, size in sizes.items() if size > 1}
    if ranks > 1 and release < NEWEST:
        flags["enable_dp_attention"] = True
    flags |= {
        "quantization": "fp8" if cast == "fp8" else None,
        "dtype": FLOATS.get(cast),
        "kv_cache_dtype": _KV_DTYPES.get(view.kv_dtype, view.kv_dtype),
        "mem_fraction_static": None if view.utilization == USUAL_UTILIZATION else view.utilization,
        **DIALECT.written(view, dict(view.deployment)),
        "disable_radix_cache": view.args.prefix_caching is False or None,
    }
    if view.args.enforce_eager:
        graphs = ("decode_cuda_graph", "prefill_cuda_graph") if release >= NEWEST else ("cuda_graph",)
        flags |= {f"disable_{name}": True for name in graphs}
    if redundant := view.deployment.redundant_experts:
        flags |= {"enable_eplb": True, "ep_num_redundant_experts": redundant}
    if view.draft_tokens:
        flags |= _speculation(view)
    if lora:
        flags |= {"enable_lora": True, "max_loras_per_batch": lora.adapters, "max_lora_rank": lora.rank}
        flags["lora_target_modules"] = "all"
    if view.deployment.weight_offload is not None:
        flags["cpu_offload_gb"] = math.ceil(view.deployment.weight_offload.to("GiB").magnitude)
    if leaves_towers_out(view, release):
        flags["language_model_only"] = True
    if nodes > 1:
        flags |= {"nnodes": nodes, "node_rank": 0, "dist_init_addr": f"{FIRST_HOST}:20000"}
    line = flags_of(view).added_to(Line(DIALECT.program, []).edited(flags))
    return str(line.edited({"disaggregation_mode": role}) if role else line)


def command_notes(view: View, role: Role | None) -> Iterator[str]:
    yield from checkpoint_notes(view)
    if name := _fp8_checkpoint(view):
        yield f"Replace {name} with a checkpoint that has fp8 weights."
    server = _one_server(view)
    if server.ranks < view.ranks:
        yield f"SGLang's replicas cannot span hosts, so run that line {view.ranks // server.ranks} times."
    if hosts(server) > 1:
        yield f"{NNODES_NOTE}."
    if role:
        yield "Prefill and decode need SGLang's router in front. Servers on one host need their own GPUs and ports."


def _fp8_checkpoint(view: View) -> str | None:
    return placeholder("fp8", view.model.name or "model") if needs_fp8_checkpoint(view) else None


def _one_server(view: View) -> View:
    """Of a dense model's replicas, as many as share a host."""
    if view.experts or view.dp == 1:
        return view
    return view.replace(dp=max(1, view.ranks // hosts(view)), replicas=1)


def _speculation(view: View) -> dict[str, Any]:
    """One chain of drafts. SGLang's count of draft tokens includes the token that the chain starts from."""
    method = str(draft_method(view))
    chain = {"speculative_num_steps": view.draft_tokens, "speculative_eagle_topk": 1}
    return {
        "speculative_algorithm": method.upper(),
        "speculative_draft_model_path": view.drafter and checkpoint_of(view.drafter),
        **({} if method in ("ngram", "dflash") else chain),
        "speculative_num_draft_tokens": view.draft_tokens + 1,
    }
