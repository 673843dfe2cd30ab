"""The layouts of one server that are worth trying, and copies of a server as one deployment."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._core.errors import KvmathError, one_of, shown
from .._core.units import measured
from ..formulas.hierarchy.placement import placement_of
from ..specs.deployment import LAYOUT, Deployment, Disaggregated, layout_text
from ..specs.hardware_views import TierView
from ..specs.layers.attention import LatentAttention
from ..specs.placement import HiSparse
from ..specs.tier import Tier
from ..specs.view import View, view_of

KINDS = ("tp", "pp", "dp", "ep", "pcp", "dcp", "hisparse", "multi-node", "aggregated", "disaggregated")
_WIDEST, _LONGEST_PIPELINE = 16, 64  # the most for TP, PP or PCP, and the most GPUs of a server with PP
_PART = re.compile(r"(tp|pp|dp|pcp|dcp)[ =]*(\d{1,6})|(ep|hisparse)\b|^\s*\d+ x \(?|[x×+,)\s]")


def checked_kinds(given: Iterable[str] | str | None) -> frozenset[str]:
    """From a list of names, or from text such as `pp, disaggregated`."""
    if not isinstance(given, Iterable | None):
        raise KvmathError(f"exclude: needs names from {', '.join(KINDS)}, not {shown(given)}")
    names = ",".join(map(str, [given] if isinstance(given, str) else given or ()))
    words = re.findall(r"[^,\s]+", names)
    kinds = frozenset(one_of("exclude", word, KINDS) for word in words)
    if kinds >= {"aggregated", "disaggregated"}:
        raise KvmathError("exclude: without both aggregated and disaggregated, nothing is left")
    return kinds


def kinds_of(server: View) -> set[str]:
    present = {name: getattr(server, name) > 1 for name in ("tp", "pp", "dp", "pcp", "dcp")}
    present |= {
        "ep": server.ep,
        "hisparse": bool(server.placement),
        "multi-node": server.gpus > server.gpu.gpus_per_node,
    }
    return {name for name, there in present.items() if there}


def layouts_of(base: View, gpus: int, tier: Tier | None) -> Iterator[View]:
    """Those that suit the model's shapes. With a tier, each comes with HiSparse too."""
    for degrees in _candidates(base, gpus):
        with contextlib.suppress(KvmathError):
            yield (server := base.replace(**degrees))
            if tier and server.pp == server.dcp == 1:  # no engine offloads with either
                yield view_of(offloading(server.deployment, tier, gpus))


def _candidates(base: View, gpus: int) -> Iterator[dict[str, Any]]:
    """A larger `gpus` only ever adds to these. A dense model's DP ranks share nothing, so they are copies."""
    widths, host = range(1, min(gpus, _WIDEST) + 1), base.gpus_per_host
    pcps = (1, 2, 4, 8, 16) if all(isinstance(mixer, LatentAttention) for mixer in base.mixers) else (1,)
    ranks = range(2, min(gpus, base.experts[0].count) + 1) if base.experts else ()
    depths = [(pp, 1) for pp in widths] + [(1, dp) for dp in ranks]
    for tp, pcp, (pp, dp) in itertools.product(widths, pcps, depths):
        size = tp * pcp * pp * dp
        if size <= gpus and _fills_hosts(size, host) and _is_usual(tp, pcp, pp, size):
            shards = [n for n in widths if tp % n == 0] if pcp == 1 else sorted({1, pcp, tp * pcp})
            whole_experts = [bool(base.experts) and size > pp]
            if base.experts and tp > 1 and pcp == dp == 1:  # TP alone can also slice them
                whole_experts = [False, True]
            for dcp, ep in itertools.product(shards, whole_experts):
                yield {"tp": tp, "pp": pp, "pcp": pcp, "dp": dp, "dcp": dcp, "ep": ep}


def _fills_hosts(size: int, host: int) -> bool:
    """Any part of one host, or whole hosts that make a power of two GPUs or three times one."""
    return size <= host or (size % host == 0 and size // (size & -size) in (1, 3))


def _is_usual(tp: int, pcp: int, pp: int, size: int) -> bool:
    if pcp == 1:
        return pp == 1 or size <= _LONGEST_PIPELINE
    return size <= 2 * _WIDEST if tp == 1 else size == tp * pcp <= _WIDEST


def read_layout(text: str) -> tuple[dict[str, Any], bool]:
    """One server's degrees, and whether it has HiSparse.

    >>> read_layout("2 x (TP2 x DP4 + EP)")
    ({'tp': 2, 'dp': 4, 'ep': True}, False)
    """
    parts = _PART.findall(text.lower())
    if _PART.sub("", text.lower()) or not any(map(any, parts)):
        raise KvmathError(f"needs a layout such as 'TP4 x PP2' or 'prefill TP4; decode DP8 + EP', not {shown(text)}")
    words = {word for _, _, word in parts}
    return {name: int(degree) for name, degree, _ in parts if name} | {"ep": "ep" in words}, "hisparse" in words


def most_servers(gpus: Any, size: Any, node: int) -> Any:
    """A server that fits in a node is not split between two."""
    in_nodes = gpus // node * (node // size) + gpus % node // size
    return np.maximum(np.where(size <= node, in_nodes, gpus // size), 0)


def offloading(server: Deployment, tier: Tier, gpus: int) -> Deployment:
    """The server with HiSparse, and its share of the tier among as many like it as `gpus` hold."""
    copies = max(int(most_servers(gpus, server.gpus, server.hardware.gpus_per_node)), 1)
    whole = TierView.of(tier).capacity_of(view_of(server.replace(dp=server.dp * copies, replicas=copies)))
    return server.replace(kv_placement=HiSparse(scaled(tier.replace(capacity=measured(whole, "B")), 1 / copies)))


def scaled(tier: Tier, factor: float) -> Tier:
    shared = {name: getattr(tier, name) for name in ("capacity", "total_bandwidth")}
    return tier.replace(assumed=tier.assumed, **{name: n * factor for name, n in shared.items() if n is not None})


def replicated(server: View, copies: int, **settings: Any) -> Deployment:
    """Copies of a dense model within a host are one server's DP ranks. Others are separate servers."""
    tier = placement_of(server).tier
    separate = server.experts or copies * server.gpus > server.gpus_per_host
    placement = {"kv_placement": HiSparse(scaled(tier.spec, copies)) if tier else None}
    return server.deployment.replace(dp=server.dp * copies, replicas=copies if separate else 1, **placement | settings)


def servers_layout(servers: Deployment | Disaggregated) -> str:
    """Such as `prefill 3 x (DP8 + EP); decode TP8`, where there are three prefill servers."""
    if not isinstance(servers, Deployment):
        return f"prefill {servers_layout(servers.prefill)}; decode {servers_layout(servers.decode)}"
    if servers.replicas == 1:
        return layout_text(servers)
    one = layout_text(servers.replace(dp=servers.dp // servers.replicas, replicas=1))
    return f"{servers.replicas} x ({one})" if " " in one else f"{servers.replicas} x {one}"


def servers_columns(servers: Deployment | Disaggregated) -> dict[str, Any]:
    """The decode side has the plain names. Aggregated, the prefill side is the same."""
    prefill, decode = (servers, servers) if isinstance(servers, Deployment) else (servers.prefill, servers.decode)
    own = view_of(decode).columns() | {"gpus": servers.gpus, "disaggregated": prefill is not decode}
    sender = {f"prefill_{name}": getattr(prefill, name) for name in LAYOUT}
    return {"layout": servers_layout(servers), **own, **sender}
