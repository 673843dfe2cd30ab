"""A deployment as everything below the public API reads it: built once, with plain fields."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, NamedTuple, cast

from .._core.dimensions import Bytes, Constant, Count
from .._core.errors import KvmathError
from .._core.terms import Term, degree, floor_div, gcd, named, plain, splits
from .._core.unit_names import readable
from .deployment import DEGREES, LAYOUT, Deployment, checked, drafter_of
from .dtypes import width_of
from .hardware import Hardware
from .hardware_views import GpuView, TierView
from .layers.attention import LatentAttention
from .layers.blocks import largest_top_k
from .layers.feedforward import Experts
from .model import Model, kv_format_of, layer_groups, layer_order
from .placement import HiSparse, Pim
from .spec import once_per_spec, plain_fields, required, traced, untraced


class Stage(NamedTuple):
    """The layers on one stage of the pipeline."""

    name: str  # in a derivation
    layers: dict[int, Count]  # how many of each group, by its place in `View.groups`
    first: bool
    last: bool


class EngineArgs(NamedTuple):
    """A deployment's engine settings. They stand apart from its view so that a search can vary them cheaply."""

    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    enforce_eager: bool
    prefix_caching: bool | None
    mem_fraction_static: float | None
    swa_full_tokens_ratio: float | None


class View:
    """A layout degree is typed as an int, but algebra may leave one free: test it with `splits` or `by_degree`."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = untraced(deployment)
        self.model = deployment.model
        self.gpu = GpuView.of(deployment.hardware)
        self.on_gpus = self.deployment.hardware is not _NO_GPU
        self.placement = deployment.kv_placement
        if isinstance(self.placement, Pim) and self.placement.sites:
            left = untraced(self.placement).left_of(self.deployment.hardware)
            self.gpu = GpuView.of(left if deployment is self.deployment else traced(left))

        degrees = {name: getattr(deployment, name) for name in DEGREES}
        if deployment is not self.deployment:
            degrees = {name: degree(name, value) for name, value in degrees.items()}
        self.tp: int = degrees["tp"]
        self.pp: int = degrees["pp"]
        self.dp: int = degrees["dp"]
        self.pcp: int = degrees["pcp"]
        self.dcp: int = degrees["dcp"]
        self.ep, self.replicas = deployment.ep, deployment.replicas

        self.draft_tokens = deployment.draft_tokens
        self.drafter: View | None = None
        if drafter := drafter_of(self.deployment):
            self.drafter = View(drafter if deployment is self.deployment else traced(drafter))
        self.mtp = self.draft_tokens > 0 and not self.drafter  # whether the model's MTP layers, if any, are loaded
        self.groups = layer_groups(self.model, self.mtp)
        self.layers: dict[int, Count] = {place: group.count for place, group in enumerate(self.groups)}
        self.mixers = [part for group in self.groups if group.mixer for part in group.mixer.parts()]
        self.experts = [group.experts for group in self.model.layers if group.experts]

        self.weight_dtype, self.compute_dtype = deployment.weight_dtype, deployment.compute_dtype
        self.kv_dtype = deployment.kv_dtype
        self.kv = kv_format_of(self.model, self.kv_dtype)
        self.utilization = deployment.gpu_memory_utilization
        sizes = plain_fields(deployment)
        self.args = EngineArgs(*(sizes[name] for name in EngineArgs._fields))
        self.kv_cache_memory: Bytes | None = sizes["kv_cache_memory"]
        self.weight_offload: Bytes | None = sizes["weight_offload"] if plain(sizes["weight_offload"]) else None

        self.gpus = _product(self.tp, self.pp, self.dp, self.pcp)
        # The DP ranks of one server, and the TP groups that share one set of experts.
        self.ranks = self.dp if self.replicas == 1 else cast(int, floor_div(self.dp, self.replicas))
        self.expert_tp_groups = _product(self.pcp, self.ranks)
        self.expert_gpus = _product(self.tp, self.expert_tp_groups)
        self.shares_experts = splits(self.ranks) and bool(self.experts)  # whether DP ranks step together
        # The GPUs that talk to each other.
        self.server_gpus = _product(self.pp, self.tp, self.expert_tp_groups if self.shares_experts else self.pcp)
        # DCP uses up PCP's copies first. The rest of it joins GPUs that have different query heads.
        both = splits(self.dcp) and splits(self.pcp)
        self.dcp_within_tp = cast(int, floor_div(self.dcp, gcd(self.dcp, self.pcp))) if both else self.dcp

        self.lookup_tier = TierView.of(deployment.lookup_tier) if deployment.lookup_tier else None
        if self.lookup_tier and plain(self.lookup_tables) > plain(room := self.lookup_tier.capacity_of(self)):
            needed, held = (readable(plain(size), "B") for size in (self.lookup_tables, room))
            raise KvmathError(f"lookup_tier: the model's tables take {needed}, and the tier holds {held}")

    @property
    def lookup_tables(self) -> Bytes:
        return named("lookup_tables", "B", required(self.model, "lookup_parameters") * width_of(self.model.dtype))

    def expert_slots(self, experts: Experts) -> Count:
        """The experts that a layer holds on all its GPUs, copies included."""
        redundant = self.deployment.redundant_experts
        return cast(Count, named("expert_slots", "", experts.count + redundant) if redundant else experts.count)

    @functools.cached_property
    def hidden(self) -> Count:
        return cast(Count, required(self.model, "hidden"))

    @functools.cached_property
    def vocab(self) -> Count:
        return cast(Count, required(self.model, "vocab"))

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The stages of the pipeline that differ from one another."""
        if type(self.pp) is Term:  # type: ignore[comparison-overlap]
            raise KvmathError("this result has no formula in pp, since stages hold whole layers; sweep pp instead")
        return _stages(self.model, self.pp, self.mtp)

    @property
    def gpus_per_host(self) -> int:
        """Under one operating system. A larger NVLink domain, such as an NVL72, is a rack of trays of four."""
        return self.gpu.gpus_per_node if self.gpu.gpus_per_node <= 16 else 4

    @functools.cached_property
    def hot_rows(self) -> Constant | None:
        """Under HiSparse, the most rows of a sparse cache that stay on the GPU, for a request and a layer."""
        if not isinstance(self.placement, HiSparse):
            return None
        top_k = largest_top_k(cache for mixer in self.mixers for cache in mixer.caches())
        return Constant(self.placement.hot_rows or (2 + self.draft_tokens) * top_k, "token")

    def has(self, *kinds: type) -> bool:
        """Whether any layer has a mixer of these kinds."""
        return any(isinstance(mixer, kinds) for mixer in self.mixers)

    @property
    def has_sparse_mla(self) -> bool:
        return any(isinstance(mixer, LatentAttention) and mixer.top_k is not None for mixer in self.mixers)

    @property
    def has_towers(self) -> bool:
        return bool(self.deployment.towers and self.deployment.model.tower_parameters)

    def replace(self, **changes: Any) -> View:
        return view_of(self.deployment.replace(**changes))

    def traced(self) -> View:
        return View(traced(self.deployment))

    def untraced(self) -> View:
        return view_of(self.deployment)

    def columns(self) -> dict[str, Any]:
        """What a row of a table says of the deployment."""
        d = self.deployment
        dtypes = {"weight_dtype": d.weight_dtype, "kv_dtype": d.kv_dtype}
        if not self.on_gpus:
            return {"model": d.model.name, **dtypes, "mtp": self.mtp}
        sizes, plain_ones = plain_fields(d), ("gpus", *LAYOUT, "draft_tokens", "gpu_memory_utilization", "towers")
        return {
            "model": d.model.name,
            "hardware": d.hardware.name,
            **{name: getattr(d, name) for name in plain_ones},
            **dtypes,
            "compute_dtype": d.compute_dtype,
            "kv_placement": d.kv_placement and repr(d.kv_placement),
            "draft_model": d.draft_model and d.draft_model.name,
            "lora": d.lora and repr(d.lora),
            "kv_cache_memory_B": sizes["kv_cache_memory"],
            "weight_offload_B": sizes["weight_offload"],
            "redundant_experts": d.redundant_experts,
            "lookup_tier": d.lookup_tier and d.lookup_tier.name,
            **self.args._asdict(),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.on_gpus:
            return model_view, (self.deployment.model, self.weight_dtype, self.kv_dtype, self.mtp)
        return view_of, (self.deployment,)


def _product(*degrees: int) -> int:
    """Factors of 1 are left out, so that a lone degree keeps its name in a derivation."""
    return functools.reduce(lambda a, b: a * b, [n for n in degrees if splits(n)] or [1])


@once_per_spec
def _stages(model: Model, pp: int, mtp: bool) -> list[Stage]:
    """Layers split evenly. Leftovers go one each from the second-last stage backwards: the last has the head."""
    counts = dict(enumerate(group.count for group in layer_groups(model, mtp)))
    if pp == 1:
        return [Stage("stage_1", counts, True, True)]
    order = layer_order(model)
    even, leftover = divmod(len(order), pp)
    distinct: dict[object, Stage] = {}
    start = 0
    for place in range(pp):
        end = start + even + (pp - 1 - leftover <= place < pp - 1)
        stage = Stage(f"stage_{place + 1}", dict(Counter(order[start:end])), place == 0, place == pp - 1)
        if stage.last:
            stage.layers.update({group: count for group, count in counts.items() if group >= len(model.layers)})
        layers = frozenset((group, plain(count)) for group, count in stage.layers.items())
        distinct.setdefault((layers, stage.first, stage.last), stage)
        start = end
    return list(distinct.values())


def view_of(deployment: Deployment) -> View:
    """The view of a deployment, or an error if a caller gave something else."""
    return _view(checked(deployment))


@once_per_spec
def _view(deployment: Deployment) -> View:
    return View(deployment)


_NO_GPU = Hardware.model_construct(bandwidth=1)


@once_per_spec
def model_view(model: Model, weight_dtype: str = "auto", kv_dtype: str = "auto", mtp: bool = False) -> View:
    """A whole model on no particular GPU, for sizes that depend on none."""
    return view_of(Deployment(model, _NO_GPU, weight_dtype=weight_dtype, kv_dtype=kv_dtype, draft_tokens=int(mtp)))
