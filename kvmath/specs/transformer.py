"""A model from the shapes that one remembers, or from its size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .._core.arguments import naming, whole
from .._core.errors import KvmathError, shown
from .._core.numerals import read_numeral
from .layers.attention import Attention, LatentAttention
from .layers.feedforward import Experts, Mlp
from .model import MOST_LAYERS, LayerGroup, Model

_SIZES = {"": 1, "m": 10**6, "million": 10**6, "b": 10**9, "billion": 10**9, "t": 10**12, "trillion": 10**12}
_MLA_HEADS, _MLA_HEAD_DIM = 128, 128  # as in DeepSeek-V3
_SQUARES_A_LAYER = 12  # a classic layer has 12 x hidden^2 parameters: 4 in attention and 8 in the MLP


def transformer(
    *,
    layers: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    heads: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    vocab: int | None = None,
    window: int | str | None = None,
    dtype: str = "bf16",
    parameters: float | str | None = None,
    latent_dim: int | None = None,
    rope_dim: int | None = None,
    experts: int | None = None,
    active_experts: int | None = None,
    tied_embeddings: bool = False,
    query_rank: int | None = None,
    shared_experts: int = 0,
    dense_layers: int = 0,
    dense_ffn: int | None = None,
) -> Model:
    """A model from whiteboard shapes. A call that needs a shape that was left out names it.

    - `parameters`, such as "70B", stands in for `ffn`, and for `hidden`, `heads` and `vocab` if they are left out. The
      model has exactly that many, and a note gives the shapes that were assumed.
    - `latent_dim` and `rope_dim` make the attention MLA, with no `kv_heads` and a `head_dim` of 128 by default. Its
      queries are compressed only if a `query_rank` is given.
    - With `experts`, a token goes to `active_experts` of them and to any `shared_experts`, and `ffn` is one expert's
      width. The first `dense_layers` have an MLP of `dense_ffn` instead.

    >>> from kvmath import kv_bytes_per_token, weight_bytes
    >>> model = transformer(parameters="70B", layers=80, kv_heads=8, head_dim=128)
    >>> weight_bytes(model), kv_bytes_per_token(model)
    (140 GB, 320 KiB/token)
    """
    layers = whole("layers", layers, most=MOST_LAYERS)
    kv_heads, head_dim, heads = _shapes(kv_heads=kv_heads, head_dim=head_dim, heads=heads)
    hidden, ffn, vocab, dense_ffn = _shapes(hidden=hidden, ffn=ffn, vocab=vocab, dense_ffn=dense_ffn)
    latent_dim, query_rank = _shapes(latent_dim=latent_dim, query_rank=query_rank)
    experts, active_experts = _shapes(experts=experts, active_experts=active_experts)
    shared_experts = whole("shared_experts", shared_experts, least=0)
    dense_layers = whole("dense_layers", dense_layers, least=0, most=layers - 1)
    if (latent_dim is None) != (rope_dim is None):
        raise KvmathError("MLA needs both latent_dim and rope_dim, such as DeepSeek's 512 and 64")
    if query_rank and not latent_dim:
        raise KvmathError("query_rank is for MLA, which needs latent_dim and rope_dim")
    if latent_dim and kv_heads not in (None, 1, heads):
        raise KvmathError("kv_heads: with latent_dim all heads share one latent, so leave it out")
    if not latent_dim and not (kv_heads and head_dim):
        raise KvmathError("the KV cache needs kv_heads and head_dim, such as 8 and 128, or latent_dim and rope_dim")
    if (experts is None) != (active_experts is None) or (active_experts or 0) > (experts or 0):
        raise KvmathError("experts needs active_experts, the number of them that a token goes to, such as 256 and 8")
    if (shared_experts or dense_layers) and not experts:
        raise KvmathError("shared_experts and dense_layers are for a model with experts")
    if bool(dense_layers) != bool(dense_ffn):
        raise KvmathError("dense_layers and dense_ffn go together, such as DeepSeek's 3 and 18432")
    if experts and not ffn and parameters is None:
        raise KvmathError("experts needs ffn, the width of one expert, or parameters")
    if parameters is not None and ffn:
        raise KvmathError("give parameters or ffn, not both: each follows from the other")
    head_dim, rest = head_dim or _MLA_HEAD_DIM, layers - dense_layers

    def group(count: int, width: int | None, routed: bool = True) -> LayerGroup:
        mixer: Attention | LatentAttention
        if latent_dim:
            dims = {"kv_rank": latent_dim, "rope_dim": rope_dim, "nope_dim": head_dim, "value_dim": head_dim}
            mixer = LatentAttention(heads=heads, window=window, q_rank=query_rank, **dims)
        else:
            mixer = Attention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, window=window)
        if experts and width and routed:
            pool = Experts(count=experts, active=active_experts, width=width)
            shared = Mlp(width=shared_experts * width) if shared_experts else None
            return LayerGroup(count=count, mixer=mixer, mlp=shared, experts=pool)
        return LayerGroup(count=count, mixer=mixer, mlp=Mlp(width=width))

    def model(*groups: LayerGroup) -> Model:
        shapes: dict[str, Any] = {"hidden": hidden, "vocab": vocab, "tied_embeddings": tied_embeddings}
        first = [group(dense_layers, dense_ffn, routed=False)] if dense_layers else []
        return Model(name="transformer", dtype=dtype, layers=(*first, *groups), **shapes)

    if parameters is None and latent_dim and not heads:
        if hidden:
            raise KvmathError("heads: is needed for the weights of MLA, such as DeepSeek's 128")
        heads = _MLA_HEADS
        return model(group(rest, ffn)).replace(notes=f"Assumed: {heads} heads, which change no size of the cache.")
    if parameters is None:
        return model(group(rest, ffn))

    size, given = _parameter_count(parameters), {"hidden": hidden, "heads": heads, "vocab": vocab}
    if not heads:  # as many as span the model's width, in a number that TP can split
        active = size * (active_experts or 1) / (experts or 1)
        span = (hidden or math.sqrt(active / layers / _SQUARES_A_LAYER)) / head_dim
        step = 8 if latent_dim else math.lcm(kv_heads or 1, 8 if span >= 8 and not hidden else 1)
        heads = step * max(1, round(span / step))
    hidden, vocab = hidden or heads * head_dim, vocab or 1
    sized = model(*_filled(size, rest, group, model))
    if given["vocab"] is None:
        sized = sized.replace(vocab=1 + (size - sized.parameters) // (hidden * (1 if sized.tied_embeddings else 2)))
    sized = sized.replace(other_parameters=size - sized.parameters or None)
    return sized.replace(notes=_assumed(sized, {"hidden": hidden, "heads": heads}, given))


def _shapes(**given: int | None) -> list[int | None]:
    return [None if value is None else whole(name, value) for name, value in given.items()]


def _parameter_count(given: float | str) -> int:
    """Here M is a million, though in a count of tokens it is 2^20."""
    if isinstance(given, str):
        with naming("parameters"):
            number, _, suffix = read_numeral(given, whole_suffixes=("",))
            if suffix.lower() not in _SIZES:
                raise KvmathError(f"needs a count such as '70B', '500M' or '1T', not {shown(given)}")
        given = round(number * _SIZES[suffix.lower()])
    return whole("parameters", given)


def _filled(
    size: int, layers: int, group: Callable[[int, int], LayerGroup], model: Callable[[LayerGroup], Model]
) -> list[LayerGroup]:
    """The widest layers within `size`. Engines cut a width into equal slices of whole blocks, so widths are round, and
    some layers are one step wider than the rest."""
    least, next_up = (model(group(layers, width)).parameters for width in (1, 2))
    if size < least:
        raise KvmathError(f"parameters: the other shapes already take {least:,}, not {size:,}; 70 billion is '70B'")
    columns = layers + (size - least) * layers // (next_up - least)  # the sum of the layers' widths
    step = next(step for step in (1024, 128, 1) if columns // layers >= (4096 if step == 1024 else step))
    steps, wider = divmod(columns // step, layers)
    return [group(n, width * step) for n, width in ((layers - wider, steps), (wider, steps + 1)) if n]


def _assumed(model: Model, shapes: dict[str, int], given: dict[str, int | None]) -> str:
    widths = [group.experts.width for group in model.layers if group.experts]
    widths = widths or [group.mlp.width for group in model.layers if group.mlp]
    guesses = [f"{name} {value:,}" for name, value in shapes.items() if not given[name]]
    guesses.append("ffn " + " and ".join(f"{width:,}" for width in widths))
    guesses += [] if given["vocab"] else ["next to no embeddings"]
    active = f", so that {model.active_parameters / 1e9:.3g}B are active" if model.layers[-1].experts else ""
    return f"Assumed from the count of parameters: {', '.join(guesses)}{active}."
