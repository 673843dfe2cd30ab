"""A model laid out on GPUs."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import model_validator

from .._core.arguments import naming
from .._core.errors import KvmathError, shown
from .._core.export import jsonable
from .._core.terms import plain
from .._core.units import Quantity
from .dtypes import TURBOQUANT, KvDtype, compute_dtype_name, weight_dtype_name
from .hardware import Hardware
from .hardware_views import GpuView
from .layers.blocks import Cache, GqaRow, Mixer, MlaRow
from .loading import Source, load_hardware, load_model, load_tier
from .lora import Lora
from .model import Model, kv_format_of, layer_groups, layer_order
from .placement import HiSparse, Pim, check_placement
from .spec import FieldError, Flag, ReadBy, Spec, Traceable, Whole, frozen, in_unit, real_between, whole_from
from .tier import Tier

DEGREES = ("tp", "pp", "dp", "pcp", "dcp")
LAYOUT = (*DEGREES, "ep", "replicas")
USUAL_UTILIZATION = 0.92

_Degree = Annotated[int, whole_from(1, 2**20)]
_Share = Annotated[float, real_between(0.001, 1)]


def _placement(given: object) -> object:
    if given is None or type(given) in (HiSparse, Pim):
        return given
    raise KvmathError(f"needs HiSparse(tier) or Pim(stack), not {shown(given)}")


def _compute_dtype(given: object) -> str:
    return "auto" if str(given).strip().lower() == "auto" else compute_dtype_name(given)


class Deployment(Spec):
    """A model on `tp * pp * dp * pcp` GPUs of one kind.

    - `tp` splits query heads and, down to one, KV heads; it splits neither an MLA cache nor an indexer.
    - `pp` splits layers and `dp` requests.
    - `pcp` splits a prompt's queries, and copies the cache and the non-expert weights.
    - `dcp` adds no GPU: it deals a cache's tokens among the GPUs that would hold copies.
    - Experts spread over `tp * pcp * dp` GPUs: whole with `ep`, sliced without. With `replicas`, the DP ranks form
      that many separate servers, and each has all the experts. With `ep`, each layer also has room for
      `redundant_experts` further copies of its busiest ones, and a GPU beyond those holds one more.
    - `draft_tokens` adds that many tokens to each request's decode step. They come from the model's multi-token
      prediction (MTP) layers, or from a separate `draft_model`; either takes weights and cache.
    - `lora` keeps room for adapters, and `towers` for any vision and audio towers.
    - `weight_offload` is a size on each GPU that stays in host memory, and that a step reads over the host link.
    - `lookup_tier` holds the model's lookup tables, such as Engram's, and a step fetches its rows from there.
    - The fields from `max_model_len` on are the engine's settings, and `max_num_seqs` and `max_num_batched_tokens`
      are for one DP rank. One that is left out is the engine's default or, if the server would not start with that,
      the nearest value with which it would. `sglang_flags` has SGLang's further flags, by its names for them.

    >>> Deployment("glm-5.3", "h200", pcp=8, dcp=8, ep=True).gpus
    8
    """

    model: Annotated[Model, ReadBy(load_model)]
    hardware: Annotated[Hardware, ReadBy(load_hardware)]
    tp: _Degree = 1
    pp: _Degree = 1
    dp: _Degree = 1
    pcp: _Degree = 1
    dcp: _Degree = 1
    ep: Flag = False
    replicas: _Degree = 1
    weight_dtype: Annotated[str, ReadBy(lambda given: weight_dtype_name(given, ""))] = "auto"
    kv_dtype: KvDtype = "auto"
    compute_dtype: Annotated[str, ReadBy(_compute_dtype)] = "auto"
    draft_tokens: Annotated[int, whole_from(0, 1024)] = 0
    gpu_memory_utilization: Annotated[float, real_between(0.01, 1)] = USUAL_UTILIZATION
    kv_cache_memory: Annotated[Quantity, in_unit("B", zero=True), Traceable("figure", "B")] | None = None
    kv_placement: Annotated[HiSparse | Pim | None, ReadBy(_placement)] = None
    draft_model: Annotated[Model, ReadBy(load_model)] | None = None
    lora: Lora | None = None
    weight_offload: Annotated[Quantity, in_unit("B", zero=True), Traceable("figure", "B")] | None = None
    towers: Flag = True
    redundant_experts: Annotated[int, whole_from(0, 2**20)] = 0
    lookup_tier: Annotated[Tier, ReadBy(load_tier)] | None = None
    max_model_len: Whole | None = None
    max_num_seqs: _Degree | None = None
    max_num_batched_tokens: Whole | None = None
    enforce_eager: Flag = False
    prefix_caching: Flag | None = None
    mem_fraction_static: _Share | None = None  # SGLang's, as are the rest
    swa_full_tokens_ratio: _Share | None = None
    sglang_flags: Annotated[dict[str, str | bool | int | float], frozen] | None = None

    def __init__(self, model: Model | Source, hardware: Hardware | Source, **options: Any) -> None:
        super().__init__(model=model, hardware=hardware, **options)

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp * self.pcp

    @model_validator(mode="after")
    def _check(self) -> Self:
        groups = layer_groups(self.model, mtp=self.draft_tokens > 0 and not self.draft_model)
        mixers = [group.mixer for group in groups if group.mixer]
        caches = [cache for mixer in mixers for cache in mixer.caches()]
        self._check_heads(mixers, caches)
        self._check_experts()
        if self.pp > (layers := len(layer_order(self.model))):
            raise FieldError(["pp"], f"{self.pp} is more stages than the model's {layers} layers")
        if self.compute_dtype != "auto":
            GpuView.of(self.hardware).peak(self.compute_dtype)
        kv = kv_format_of(self.model, self.kv_dtype).name
        if kv.endswith("ds_mla") and any(isinstance(cache.keeps, GqaRow) for cache in caches):
            raise KvmathError(f"kv_dtype {kv} is for latent attention; this model takes fp8 or nvfp4")
        if kv in TURBOQUANT and any(isinstance(cache.keeps, MlaRow) for cache in caches):
            raise KvmathError(f"kv_dtype {kv} is not for latent attention; this model takes fp8")
        if self.lookup_tier and not self.model.lookup_parameters:
            raise FieldError(
                ["lookup_tier"], f"{self.model.name or 'this model'} has no lookup_parameters to put there"
            )
        if self.draft_model and not self.draft_tokens:
            raise FieldError(["draft_model"], "needs draft_tokens, the number of tokens that it drafts for a step")
        with naming("draft_model"):
            drafter_of(self)
        if self.kv_placement:
            check_placement(self.kv_placement, caches, self.model.name or "this model")
        return self

    def _check_heads(self, mixers: Sequence[Mixer], caches: list[Cache]) -> None:
        for heads in (heads for mixer in mixers for heads in mixer.split_heads()):
            if heads % self.tp:
                valid = ", ".join(str(n) for n in range(1, 129) if heads % n == 0)
                raise FieldError(["tp"], f"{self.tp} does not divide the {heads} heads; try {valid}")
        for kv_heads in (plain(cache.kv_heads) for cache in caches if cache.part == "attention"):
            if kv_heads % self.tp and self.tp % kv_heads:
                raise FieldError(["tp"], f"{self.tp} must divide the {kv_heads} KV heads, or be a multiple of them")
            if (copies := self.pcp * max(1, self.tp // kv_heads)) % self.dcp:
                raise FieldError(
                    ["dcp"],
                    f"{self.dcp} must divide the number of GPUs that hold the same cache: "
                    f"pcp {self.pcp} x max(1, tp {self.tp} // {kv_heads} KV heads) = {copies}",
                )

    def _check_experts(self) -> None:
        if self.dp % self.replicas:
            raise FieldError(["replicas"], f"{self.replicas} does not divide dp {self.dp}")
        if self.ep and not any(group.experts for group in self.model.layers):
            raise FieldError(["ep"], f"{self.model.name or 'this model'} has no experts; leave ep off")
        if self.redundant_experts and not self.ep:
            raise FieldError(["redundant_experts"], "are copies of whole experts, so they need ep=True")

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON would hold them, with the models and the hardware by name."""
        specs = "model", "hardware", "draft_model", "lookup_tier"
        names = {name: spec.name for name in specs if (spec := getattr(self, name))}
        return {
            name: names[name] if name in names else jsonable(getattr(self, name)) for name in type(self).model_fields
        } | {"gpus": self.gpus}

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        options = [(name, v.name if isinstance(v, Model | Tier) else v) for name, v in super().__repr_args__()[2:]]
        return [(None, self.model.name), (None, self.hardware.name), *options]


def drafter_of(deployment: Deployment) -> Deployment | None:
    """The separate draft model, laid out as the target is, on its last pipeline stage."""
    if (model := deployment.draft_model) is None:
        return None
    layout = {name: getattr(deployment, name) for name in LAYOUT if name != "pp"}
    layout["ep"] = deployment.ep and any(group.experts for group in model.layers)
    return Deployment(model, deployment.hardware, **layout, kv_dtype=deployment.kv_dtype.removesuffix("_ds_mla"))


class Disaggregated(Spec):
    """Prefill on one deployment and decode on another, with each request's KV passed between them.

    A side's workers are its `dp` and `replicas`. The sides may differ in layout and GPU, but store KV alike.

    >>> llama = Deployment("llama-3.1-70b", "h100", tp=4)
    >>> Disaggregated(llama.replace(dp=2, replicas=2), llama).gpus
    12
    """

    prefill: Annotated[Deployment, ReadBy(lambda given: checked(given))]
    decode: Annotated[Deployment, ReadBy(lambda given: checked(given))]

    def __init__(self, prefill: Deployment, decode: Deployment, **unknown: Any) -> None:
        super().__init__(prefill=prefill, decode=decode, **unknown)

    @property
    def gpus(self) -> int:
        return self.prefill.gpus + self.decode.gpus

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_same_cache(self.prefill, self.decode, "prefill and decode")
        return self

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [(None, self.prefill), (None, self.decode)]


def check_same_cache(first: Deployment, second: Deployment, both: str) -> None:
    """Refuse two deployments between which a cache cannot be copied as it is."""
    if first.model != second.model:
        raise KvmathError(f"{both} must serve one model, not {first.model.name} and {second.model.name}")
    formats = [kv_format_of(d.model, d.kv_dtype) for d in (first, second)]
    rows = [cache.keeps for group in first.model.layers if group.mixer for cache in group.mixer.caches()]
    stored = [
        [(kv.width, kv.head_scales, isinstance(row, MlaRow) and row.packed(kv.name)) for row in rows] for kv in formats
    ]
    if stored[0] != stored[1]:
        raise KvmathError(f"{both} must store KV alike, not as {formats[0].name} and {formats[1].name}")


def layout_text(deployment: Deployment) -> str:
    """Such as `PCP8 x DCP8 + EP`."""
    degrees = [f"{name.upper()}{n}" for name in DEGREES if (n := getattr(deployment, name)) > 1]
    text = " x ".join(degrees) or "TP1"
    if deployment.ep:
        text += " + EP"
    if deployment.kv_placement:
        text += f" + {type(deployment.kv_placement).__name__}"
    return text if deployment.replicas == 1 else f"{text} ({deployment.replicas} servers)"


def label(deployment: Deployment) -> str:
    """Such as `glm-5.3 on 8 x h200 (TP8)`."""
    where = f"{deployment.model.name or 'model'} on {deployment.gpus} x {deployment.hardware.name or 'GPU'}"
    return where if layout_text(deployment) == "TP1" else f"{where} ({layout_text(deployment)})"


def with_settings(deployment: Deployment, **settings: Any) -> Deployment:
    """With those of the engine's settings that a function's keywords give."""
    given = {name: value for name, value in settings.items() if value is not None}
    return checked(deployment).replace(**given) if given else checked(deployment)


def checked(deployment: object) -> Deployment:
    if not isinstance(deployment, Deployment):
        raise KvmathError(f"needs a Deployment, such as Deployment('llama-3.1-8b', 'h100'), not {shown(deployment)}")
    return deployment
