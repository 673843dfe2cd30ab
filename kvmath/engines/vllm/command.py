"""A deployment as a `vllm serve` line."""

import math
import shlex
from collections.abc import Iterator
from typing import Any

from ..._core.terms import plain
from ...formulas.hierarchy.placement import placement_of
from ...specs.layers.recurrent import Recurrent
from ...specs.view import View
from ..checkpoint import FIRST_HOST, FLOATS, NNODES_NOTE, checkpoint_notes, checkpoint_of, hosts, quantizes_on_load
from ..lines import Line, written
from ..logs import GIB
from ..startup import Role
from .backends import as_served
from .paging import host_pools
from .reading import DEGREE_FLAGS, DIALECT
from .versions import Rules

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}

Flags = dict[str, Any]  # True is a switch, and a false value is left out


def serve_command(view: View, rules: Rules, role: Role | None) -> str:
    """The line for one of the deployment's servers, on its first host, quoted for a POSIX shell."""
    settings = DIALECT.written(view, dict(view.deployment))
    flags = _layout(view) | _nodes(view, rules) | _dtypes(view, rules) | settings
    flags |= _extras(view) | _connectors(view, rules, role)
    layout = "VLLM_SSM_CONV_STATE_LAYOUT=DS " if role and view.has(Recurrent) else ""  # as NIXL needs it
    program = f"{layout}vllm serve {shlex.quote(checkpoint_of(view))}"
    return str(Line(program, [written(name, value) for name, value in flags.items() if value or name in settings]))


def command_notes(view: View, rules: Rules, role: Role | None) -> Iterator[str]:
    yield from checkpoint_notes(view)
    if view.lookup_tier:
        yield "The line does not set up lookup_tier. vLLM keeps Engram tables in host memory: see its --engram-config."
    if "nnodes" in (nodes := _nodes(view, rules)):
        yield f"{NNODES_NOTE} and --headless."
    elif nodes:
        yield "A line with a ray backend needs its hosts joined in a Ray cluster first."
    if role:
        yield (
            "Prefill and decode need a router in front. Set VLLM_NIXL_SIDE_CHANNEL_HOST to each host's own address; "
            "servers that share a host need their own GPUs, --port and VLLM_NIXL_SIDE_CHANNEL_PORT."
        )


def _layout(view: View) -> Flags:
    sizes = {name: getattr(view, name) for name in DEGREE_FLAGS} | {"dp": view.ranks}
    flags: Flags = {DEGREE_FLAGS[name]: size for name, size in sizes.items() if size > 1}
    both = view.pcp > 1 and view.dcp > 1
    flags |= {"enable-expert-parallel": view.ep, "dcp-comm-backend": "ag_rs" if both else None}
    idle = view.expert_gpus - view.experts[0].count if view.ep else 0  # GPUs that would have no expert
    if redundant := view.deployment.redundant_experts or max(idle, 0):
        flags |= {"enable-eplb": True, "eplb-config": {"num_redundant_experts": redundant}}
    return flags


def _nodes(view: View, rules: Rules) -> Flags:
    nodes = hosts(view)
    if nodes == 1:
        return {}
    if rules.has_nnodes and view.gpu.architecture != "tpu":
        return {"nnodes": nodes, "node-rank": "0", "master-addr": FIRST_HOST}
    if view.ranks == 1:
        return {"distributed-executor-backend": "ray"}
    return {"data-parallel-backend": "ray", "data-parallel-size-local": max(view.ranks // nodes, 1)}


def _dtypes(view: View, rules: Rules) -> Flags:
    declared = view.kv_dtype == "auto" and view.model.kv_dtype != "auto"  # perhaps by a spec, and not the checkpoint
    kv = as_served(view, rules).kv.name if declared else view.kv_dtype
    cast = view.weight_dtype if quantizes_on_load(view) else None
    return {
        "quantization": "fp8" if cast == "fp8" else None,
        "dtype": "float32" if view.kv_dtype == "fp32" else FLOATS.get(cast or ""),
        "kv-cache-dtype": None if kv in ("auto", "fp32") else FLOATS.get(kv, kv),
    }


def _extras(view: View) -> Flags:
    """Drafts, adapters, a fixed budget, offloaded weights and towers."""
    flags: Flags = {"kv-cache-memory-bytes": view.kv_cache_memory and int(plain(view.kv_cache_memory))}
    if view.drafter:
        source = {"method": view.drafter.model.drafter or "draft_model", "model": checkpoint_of(view.drafter)}
    else:
        source = {"method": "mtp" if view.model.mtp_layers else "ngram"}
    if view.draft_tokens:
        flags["speculative-config"] = source | {"num_speculative_tokens": view.draft_tokens}
    if lora := view.deployment.lora:
        flags |= {"enable-lora": True, "max-loras": lora.adapters, "max-lora-rank": lora.rank}
        flags["fully-sharded-loras"] = lora.fully_sharded
    if view.weight_offload is not None:
        flags["cpu-offload-gb"] = f"{plain(view.weight_offload) / GIB:g}"
    return flags | {"language-model-only": bool(view.model.tower_parameters) and not view.deployment.towers}


def _connectors(view: View, rules: Rules, side: Role | None) -> Flags:
    flags: Flags = {}
    role, placement = _KV_ROLES.get(side or ""), placement_of(view)
    connectors: list[dict[str, Any]] = [{"kv_connector": "NixlConnector", "kv_role": role}] if role else []
    if placement.tier:
        pool = {"host_pool_gib": math.floor(plain(placement.tier.capacity_of(view)) / host_pools(view, rules) / GIB)}
        connectors.append(
            {"kv_connector": "HiSparseConnector", "kv_role": "kv_both", "kv_connector_extra_config": pool}
        )
        flags["attention-config"] = {"hisparse_config": {"device_buffer_size": int(plain(view.hot_rows))}}
    if len(connectors) > 1:
        both = {"connectors": connectors}
        connectors = [{"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": both}]
    return flags | {"kv-transfer-config": connectors[0] if connectors else None}
