"""A model is an embedding, groups of like layers and an output head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from .._core.arguments import whole
from .._core.dimensions import Count
from .._core.errors import KvmathError, shown, suggestion
from .._core.tables import Table, Tabular
from .._core.terms import plain
from .dtypes import FloatDtype, Format, KvDtype, KvFormat, WeightFormat, kv_format, weight_format
from .layers.attention import Attention, CompressedAttention, LatentAttention
from .layers.blocks import Matrix, Mixer, vector
from .layers.feedforward import Experts, Mlp
from .layers.recurrent import AttentionBesideMamba2, DeltaNet, Kda, Mamba1, Mamba2, ShortConv
from .spec import (
    Documented,
    FieldError,
    Flag,
    FrozenDict,
    Shape,
    ShapeOrZero,
    Spec,
    Traceable,
    Whole,
    frozen,
    once_per_spec,
    required,
    whole_from,
    word_from,
)

MOST_LAYERS = 10_000
FP32_NOTE = "The checkpoint is fp32. Engines usually serve it in 16 bits, at half the size."
AnyMixer = (
    Attention
    | LatentAttention
    | CompressedAttention
    | Mamba1
    | Mamba2
    | DeltaNet
    | Kda
    | ShortConv
    | AttentionBesideMamba2
)


def _default_kind(mixer: object) -> object:
    if isinstance(mixer, Mixer) and not isinstance(mixer, AnyMixer):
        raise TypeError(f"{type(mixer).__name__} must be added to AnyMixer in {__name__}")
    return mixer | {"kind": str(mixer.get("kind", "attention")).lower()} if isinstance(mixer, dict) else mixer


class LayerGroup(Spec):
    """`count` like layers, at the indices `at` or else following the group before.

    `formats` maps a block (`mixer`) or a matrix (`mixer.o_proj`) to a format other than the model's `weight_dtype`.
    """

    count: Annotated[Any, whole_from(1, MOST_LAYERS), Traceable("shape")]
    at: tuple[Annotated[int, whole_from(0)], ...] | None = None
    mixer: Annotated[AnyMixer, Field(discriminator="kind"), BeforeValidator(_default_kind)] | None = None
    mlp: Mlp | None = None
    experts: Experts | None = None
    norms: Annotated[int, whole_from(0)] = 2  # vectors as wide as the model; a norm with a bias counts twice
    other_parameters: ShapeOrZero | None = None  # unquantised, and held by every GPU
    formats: Annotated[dict[str, Format], frozen] = FrozenDict()

    def _symbol(self, name: str) -> str:
        return "layers" if name == "count" else name

    def blocks(self, hidden: Count) -> dict[str, list[Matrix]]:
        """One layer's matrices. `experts` lists a single expert's, and `routing` what comes before them."""
        blocks = {"mixer": self.mixer.matrices(hidden) if self.mixer else []}
        blocks["norms"] = [vector("norms", self.norms * hidden)]
        if self.other_parameters is not None:
            blocks["norms"].append(vector("other", self.other_parameters))
        if self.mlp:
            blocks["mlp"] = self.mlp.matrices(hidden)
        if self.experts:
            blocks |= {"routing": self.experts.routing_matrices(hidden), "experts": self.experts.matrices(hidden)}
        return blocks


class Model(Tabular, Documented):
    """A decoder-only language model. Get one from `load_model` or `transformer`."""

    checkpoint: str = ""  # the hub id or folder that `vllm serve` takes
    family: str = ""  # the checkpoint's `model_type` and
    quant_method: str = ""  # its `quant_method`, for the rules of an engine that go by name
    hidden: Shape | None = None
    vocab: Shape | None = None
    max_context: Whole | None = None
    tied_embeddings: Flag = False
    dtype: FloatDtype = "bf16"
    weight_dtype: Format | None = None  # of the layers' matrices, where the checkpoint is quantised
    head_dtype: Format | None = None
    embedding_dtype: Format | None = None  # and so that of a tied head
    kv_dtype: KvDtype = "auto"  # where the checkpoint declares a KV format
    lookup_parameters: ShapeOrZero | None = None  # tables besides the embedding, read a row at a time
    lookup_rows: Shape | None = None  # that a token reads from them
    lookup_dim: Shape | None = None  # values in a row
    lookup_layer: ShapeOrZero | None = None  # the first that needs those rows, from 0
    other_parameters: ShapeOrZero | None = None  # outside the layers, besides the final norm
    final_norm: Flag = True
    embedding_dim: Shape | None = None  # where the table is narrower than the model, and is projected in and out
    head_rows: ShapeOrZero | None = None  # if not `vocab`: 0 in an embedding model, 1 in a reward model
    tower_parameters: Annotated[int, whole_from(0)] = 0  # of vision and audio encoders, and their projectors
    drafter: Annotated[str, word_from("eagle", "eagle3", "dflash")] | None = None
    target_features: Shape | None = None  # how many values a drafter reads from its target for each token
    layers: Annotated[tuple[LayerGroup, ...], Field(min_length=1)]
    mtp_layers: tuple[LayerGroup, ...] = ()

    _provenance: ClassVar[frozenset[str]] = Documented._provenance | {"checkpoint", "family", "quant_method"}

    @model_validator(mode="after")
    def _check(self) -> Self:
        total = sum(group.count for group in self.layers)
        if total + sum(group.count for group in self.mtp_layers) > MOST_LAYERS:
            raise FieldError(["layers"], f"a model has at most {MOST_LAYERS:,} layers")
        if self.tied_embeddings and self.head_rows is not None:
            raise FieldError(["head_rows"], "a head with rows of its own cannot be tied to the embedding")
        if (self.lookup_layer or 0) >= total:
            raise FieldError(["lookup_layer"], f"counts from 0, and the model has {total} layers")
        if any(group.at for group in self.layers):
            indices = sorted(index for group in self.layers for index in group.at or ())
            if indices != list(range(total)) or any(len(group.at or ()) != group.count for group in self.layers):
                raise FieldError(["layers"], f"each group's `at` must list its layers, covering 0 to {total - 1} once")
        for field in "layers", "mtp_layers":
            for place, group in enumerate(getattr(self, field)):
                blocks = group.blocks(1) if group.formats else {}
                names = [*blocks, *(f"{block}.{matrix.name}" for block in blocks for matrix in blocks[block])]
                if unknown := next((name for name in group.formats if name not in names), None):
                    problem = f"{shown(unknown)} is unknown; {suggestion(unknown, names)}"
                    raise FieldError([field, place, "formats"], problem)
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated again. One with other weights no longer names the checkpoint."""
        copy = super().replace(**changes)
        weights = changes.keys() - self._provenance - {"max_context", "kv_dtype", "dtype"}  # which flags can change
        if all(getattr(copy, name) == getattr(self, name) for name in weights):
            return copy
        return super().replace(**{"checkpoint": "", "quant_method": ""} | changes)

    def with_attention(self, **fields: Any) -> Self:
        """A copy with these fields changed on every attention layer: `kv_heads` for GQA, `window` to evict all but
        that many tokens, or `top_k` to keep all and read that many.

        A `window` or `top_k` never widens what a layer sees: a shorter sliding window or chunk stays as it is.

        >>> from kvmath import kv_cache, load_model
        >>> kv_cache(load_model("llama-3.1-70b").with_attention(window="4K"), context="32K").total
        1.25 GiB
        """
        if not any(group.mixer and group.mixer.caches() for group in self.layers):
            raise KvmathError(f"{self.name or 'this model'} has no attention layers")
        return self.replace(
            **{
                name: [group.replace(mixer=_with_attention(group.mixer, fields)) for group in getattr(self, name)]
                for name in ("layers", "mtp_layers")
            }
        )

    @property
    def parameters(self) -> int:
        """Those of the text model: tied embeddings once, and no towers or MTP layers."""
        return self._count("count")

    @property
    def active_parameters(self) -> int:
        """As `parameters`, with only the experts that one token goes to."""
        return self._count("active")

    def _count(self, which_experts: str) -> int:
        ends = end_matrices(self)
        outside = ends["embedding"] + ends["final_norm"] + ([] if self.tied_embeddings else ends["lm_head"])
        total = sum(matrix.rows * matrix.columns for matrix in outside)
        for group in self.layers:
            for block, matrices in group.blocks(required(self, "hidden")).items():
                copies = getattr(group.experts, which_experts) if block == "experts" else 1
                total += group.count * copies * sum(matrix.rows * matrix.columns for matrix in matrices)
        return int(plain(total))

    def _tables(self) -> list[Table]:
        def rows() -> Iterator[tuple[object, ...]]:
            for label, groups in ("", self.layers), (" MTP", self.mtp_layers):
                for group in groups:
                    for place, block in enumerate(filter(None, (group.mixer, group.mlp, group.experts))):
                        yield "" if place else f"{group.count}{label}", repr(block)

        shapes = {name: getattr(self, name) for name in ("hidden", "vocab", "max_context", "tower_parameters")}
        dtype = f"quantised from {self.dtype}" if is_quantized(self) else self.dtype
        title = ", ".join([dtype, *(f"{name} {value:,}" for name, value in shapes.items() if value)])
        return [Table(f"{self.name or 'Model'}: {title}", list(rows()), ("layers", "block"), self.notes)]


def _with_attention(mixer: Mixer | None, fields: dict[str, Any]) -> Mixer | None:
    if isinstance(mixer, AttentionBesideMamba2):
        return mixer.replace(attention=_with_attention(mixer.attention, fields))
    if not mixer or not mixer.caches():
        return mixer
    known = [name for name in type(mixer).model_fields if name != "kind"]
    if unknown := next((name for name in fields if name not in known), None):
        raise KvmathError(f"{type(mixer).__name__} has no {shown(unknown)}; it has {', '.join(known)}")
    spans = {name: whole(name, fields[name]) for name in ("window", "top_k") if fields.get(name) is not None}
    local = getattr(mixer, "window", None) or getattr(mixer, "chunk", None)
    if isinstance(mixer, CompressedAttention):
        if "window" in spans:
            raise KvmathError("window: compressed attention keeps rows beyond its window, so this would evict nothing")
        local = None if mixer.ratio else 1  # a layer with no compressed rows has none to select
    if len(spans) == 1 and local:
        if local <= min(spans.values()):
            return mixer.replace(**{name: value for name, value in fields.items() if name not in spans})
        fields = {name: None for name in ("window", "chunk") if name in known} | fields
    return mixer.replace(**fields)


def end_matrices(model: Model) -> dict[str, list[Matrix]]:
    """The matrices outside the layers. The head is listed even if it is tied to the embedding."""
    hidden, vocab = required(model, "hidden"), required(model, "vocab")
    width = hidden if model.embedding_dim is None else model.embedding_dim
    head_rows = vocab if model.head_rows is None else model.head_rows
    tables = [] if model.drafter == "dflash" else [Matrix("embedding", vocab, width)]
    if model.lookup_parameters is not None:
        tables.append(vector("lookup_tables", model.lookup_parameters, None))
    final = [vector("final_norm", hidden)] if model.final_norm else []
    if model.other_parameters is not None:
        final.append(vector("other", model.other_parameters))
    if model.embedding_dim is not None:
        final.append(Matrix("project_in_and_out", 2 * hidden, width, most_shards=1))
    if model.target_features is not None:
        final.append(Matrix("fc", hidden, model.target_features, most_shards=1))
    head = [Matrix("lm_head", head_rows, width)] if plain(head_rows) else []
    return {"embedding": tables, "final_norm": final, "lm_head": head}


def end_format_of(model: Model, matrix: Matrix) -> WeightFormat:
    head = model.head_dtype or (model.embedding_dtype if model.tied_embeddings else None)
    return {"embedding": model.embedding_dtype, "lm_head": head}.get(matrix.name) or weight_format(model.dtype)


def layer_groups(model: Model, mtp: bool = False) -> tuple[LayerGroup, ...]:
    return model.layers + model.mtp_layers if mtp else model.layers


@once_per_spec
def layer_order(model: Model) -> list[int]:
    """The place in `model.layers` of each layer's group, first layer to last."""
    if not model.layers[0].at:
        return [place for place, group in enumerate(model.layers) for _ in range(plain(group.count))]
    places = {index: place for place, group in enumerate(model.layers) for index in group.at or ()}
    return [places[index] for index in range(len(places))]


def is_quantized(model: Model) -> bool:
    return model.weight_dtype is not None or any(group.formats for group in model.layers)


def kv_format_of(model: Model, kv_dtype: str) -> KvFormat:
    return kv_format(next(name for name in (kv_dtype, model.kv_dtype, model.dtype) if name != "auto"))


def weight_format_of(model: Model, group: LayerGroup, block: str, matrix: Matrix, weight_dtype: str) -> WeightFormat:
    if matrix.role != "linear":
        return weight_format(model.dtype)
    if weight_dtype != "auto":
        return weight_format(weight_dtype)
    own = group.formats.get(f"{block}.{matrix.name}") or group.formats.get(block)
    return own or model.weight_dtype or weight_format(model.dtype)
