"""The terms in which every kind of block states its weights, its cache and its work."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..._core.dimensions import Bytes, Count, Number, Tokens
from ..._core.terms import ceil_div, formula, named, plain, splits
from ..spec import Spec


class Matrix(NamedTuple):
    """A tensor of weights. Only a `linear` one is ever quantised, and a `vector` is not multiplied by."""

    name: str
    rows: Count
    columns: Count = 1
    role: Literal["linear", "unquantized", "vector"] = "linear"
    most_shards: Count | None = None  # how many ways TP can split it; None is any number


def vector(name: str, size: Count, most_shards: Count | None = 1) -> Matrix:
    return Matrix(name, size, 1, "vector", most_shards)


class GqaRow(NamedTuple):
    """A key and a value for each KV head: multi-head, grouped-query (GQA) or multi-query attention."""

    kv_heads: Count
    key_dim: Count
    value_dim: Count


class MlaRow(NamedTuple):
    """One latent that serves all heads as both key and value, and its RoPE part: multi-head latent attention (MLA)."""

    latent_dim: Count
    rope_dim: Count
    packed_scales: Bytes  # in the fp8_ds_mla format
    packs_fp8: bool  # whether plain `fp8` means that format, as it does for sparse attention

    def packed(self, kv_dtype: str) -> bool:
        """Whether it is stored in a `ds_mla` format."""
        return kv_dtype.endswith("ds_mla") or (kv_dtype == "fp8" and self.packs_fp8)


class IndexKey(NamedTuple):
    """What an indexer keeps of a token. Its dtype does not follow the KV's; None is fp8 with scales."""

    index_dim: Count
    dtype: str | None


class Expanded(NamedTuple):
    """The shapes that turn an MLA latent back into a key and a value for each head."""

    rank: Count
    nope_dim: Count
    rope_dim: Count
    value_dim: Count


class Cache(NamedTuple):
    """What one layer keeps of each token, and how its query heads read that. No GPU's share is taken yet."""

    part: Literal["attention", "indexer"]
    keeps: GqaRow | MlaRow | IndexKey
    heads: Count | None  # None in a whiteboard model, which then has no step
    key_dim: Count
    value_dim: Count
    window: Tokens | None = None  # a sliding window: only the latest rows are kept
    chunk: Tokens | None = None  # a query sees back to the start of its chunk
    top_k: Tokens | None = None  # a query reads only the rows selected for it
    ratio: Count | None = None  # one row stands for this many tokens
    stored: bool = True  # False where the layer reads another layer's rows
    expanded: Expanded | None = None

    @property
    def kv_heads(self) -> Count:
        """How many heads have rows of their own: beyond that, TP makes copies."""
        return self.keeps.kv_heads if isinstance(self.keeps, GqaRow) else 1


class State(NamedTuple):
    """What one layer keeps on one GPU for a request of any length."""

    size: Bytes
    multiply_adds: Count  # for each token; 0 for a buffer that a step does not stream
    conv_column: Bytes = 0  # what one more input of its convolution would take


class Mixer(Spec):
    """The part of a layer that mixes tokens. A subclass names itself in a `kind` field, and joins `AnyMixer`."""

    def matrices(self, hidden: Count) -> list[Matrix]:
        raise NotImplementedError

    def caches(self) -> list[Cache]:
        return []

    def state(self, width: Bytes, tp: int) -> State | None:
        """One GPU's share. `width` is that of the model's own dtype."""
        return None

    def parts(self) -> list["Mixer"]:
        """The mixers that run side by side in this one's layer."""
        return [self]

    def split_heads(self) -> list[int]:
        """The counts of heads that TP must divide."""
        heads = getattr(self, "heads", None)
        return [heads] if heads else []


@formula
def _per_gpu(whole: Count, gpus: Count) -> Count:
    return ceil_div(whole, gpus)


def share(name: str, whole: Number, gpus: Count) -> Number:
    """The fullest GPU's share of a number of heads, experts or requests."""
    return named(f"{name}_per_gpu", "", _per_gpu(whole, gpus)) if splits(gpus) else whole


def largest_top_k(caches: Iterable[Cache]) -> int:
    """0 where none is sparse."""
    return max((plain(cache.top_k) or 0 for cache in caches), default=0)
