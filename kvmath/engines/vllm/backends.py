"""The attention backend that vLLM picks on an NVIDIA GPU, and the KV format that follows from it.

Each kind of attention has an order of preference. The first backend in it that takes the KV dtype and the layout wins.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...specs.dtypes import TURBOQUANT
from ...specs.layers.attention import Attention, CompressedAttention, LatentAttention
from ...specs.layers.blocks import Mixer
from ...specs.model import FP32_NOTE, is_quantized
from ...specs.spec import once_per_spec
from ...specs.view import View
from ..checkpoint import FP8
from .versions import Rules

_16_BIT = {"bf16", "fp16"}
_PER_HEAD = {"fp8_per_token_head", "int8_per_token_head", "int4_per_token_head"}
KV_DTYPES = _16_BIT | FP8 | _PER_HEAD | {"fp32", "fp8_e5m2", "fp8_inc", "nvfp4", "fp8_ds_mla", "nvfp4_ds_mla"}
KV_DTYPES |= TURBOQUANT.keys()
WITHOUT_FP8 = ("turing", "ampere")
FROM_HOPPER = ("hopper", "blackwell", "blackwell-rtx")
_KNOWN = (*WITHOUT_FP8, "ada", *FROM_HOPPER)


class Backend(NamedTuple):
    name: str
    kv_dtypes: set[str]
    block_tokens: int = 16  # the smallest block that its kernels take
    dcp: bool = True
    packs: bool = False  # it stores fp8 as fp8_ds_mla: with scales, and the RoPE part in 16 bits
    stride_rows: int = 1  # under HiSparse, a block of the pool is a multiple of this many rows


def attends_within_images(view: View) -> bool:
    """Gemma attends both ways within an image, which few backends can. The sizes that share caches do not."""
    shares_caches = any(isinstance(mixer, Attention) and mixer.shares_cache for mixer in view.mixers)
    gemma = view.model.family in ("gemma3", "gemma4", "gemma4_unified")
    return gemma and view.deployment.towers and not shares_caches


@once_per_spec
def as_cached(view: View) -> View:
    """vLLM expands MiniCPM3's latent, and caches a key and a padded value for each head. For cache sizes only."""
    if view.model.family != "minicpm3" or not view.has(LatentAttention):
        return view
    mla = next(mixer for mixer in view.mixers if isinstance(mixer, LatentAttention))
    expanded = Attention(heads=mla.heads, kv_heads=mla.heads, head_dim=mla.nope_dim + mla.rope_dim)
    layers = [group.replace(mixer=expanded, formats={}) for group in view.model.layers]
    return view.replace(model=view.model.replace(layers=layers), dcp=1)


@once_per_spec
def backends(view: View, rules: Rules) -> list[Backend | None]:
    """One for each kind of attention layer, or None where there is none. Other vendors' are not known: no entries."""
    if view.gpu.architecture not in _KNOWN:
        return []

    orders = [_order(view, mixer, rules) for mixer in as_cached(view).mixers if mixer.caches()]
    return [
        next((b for b in order if view.kv.name in b.kv_dtypes and (b.dcp or view.dcp == 1)), None) for order in orders
    ]


def main_backend(view: View, rules: Rules) -> Backend:
    """That of the first attention layer, or one with no name and no demands."""
    return next(iter(backends(view, rules)), None) or Backend("", set())


def _order(view: View, mixer: Mixer, rules: Rules) -> Iterator[Backend]:
    if isinstance(mixer, Attention):
        yield from _for_gqa(view, mixer, rules)
    elif isinstance(mixer, LatentAttention):
        yield from _for_sparse_mla(view, mixer) if mixer.top_k else _for_mla(view, mixer)
    elif view.gpu.architecture in FROM_HOPPER:
        yield Backend("FLASHMLA_SPARSE_DSV4", {"fp8_ds_mla"}, 256, dcp=False)


def _for_gqa(view: View, mixer: Attention, rules: Rules) -> Iterator[Backend]:
    gpu, head, images = view.gpu.architecture, mixer.head_dim, attends_within_images(view)
    triton = _16_BIT | FP8 | _PER_HEAD | {"fp32", "fp8_e5m2"}
    if gpu in WITHOUT_FP8:
        triton = {name for name in triton if not name.startswith("fp8")}
    if mixer.value_dim not in (None, head):
        takes_fp8 = gpu in ("ada", "blackwell-rtx") or (gpu == "hopper" and rules.unlike_widths_take_fp8_on_hopper)
        yield Backend("DIFFKV", _16_BIT | FP8 if takes_fp8 else _16_BIT)
        return

    flashinfer = _16_BIT | FP8 | {"fp8_e5m2"}
    if gpu == "blackwell" or (rules.nvfp4_kv_before_blackwell and head > 64 and not mixer.sinks):
        flashinfer |= {"nvfp4"}
    if head not in (64, 128, 256, 512) or (images and (gpu == "blackwell" or not rules.flashinfer_takes_images)):
        flashinfer = set()

    if gpu == "blackwell":
        if images and head >= 256:
            yield Backend("TRITON_FLASHINFER", _16_BIT | FP8, 64)
        yield Backend("FLASHINFER", flashinfer)
        yield Backend("FLASH_ATTN", _16_BIT | FP8)
    elif gpu == "hopper":
        yield Backend("FLASH_ATTN", _16_BIT)
        yield Backend("FLASH_ATTN", set() if images and head < 256 else FP8, 64 if head == 512 else 16)
        yield Backend("FLASHINFER", flashinfer)
    elif view.model.family.startswith("gemma4"):  # its two widths of head must share a backend
        yield Backend("FLASHINFER", flashinfer & {"nvfp4"})
    elif gpu != "turing":
        yield Backend("FLASH_ATTN", set() if mixer.sinks or images or head > 256 else _16_BIT)
        yield Backend("FLASHINFER", set() if mixer.sinks and gpu != "blackwell-rtx" else flashinfer)
    yield Backend("TRITON_ATTN", triton, dcp=False)
    if rules.minor >= 20 and not (mixer.sinks or mixer.window or mixer.chunk or images):
        yield Backend("TURBOQUANT", set(TURBOQUANT), dcp=False)


def _for_mla(view: View, mixer: LatentAttention) -> Iterator[Backend]:
    gpu = view.gpu.architecture
    if mixer.kv_rank + mixer.rope_dim in (320, 512, 576):
        if gpu == "blackwell":
            yield Backend("FLASHINFER_MLA", _16_BIT | FP8, 32)
        if gpu == "hopper":
            yield Backend("FLASH_ATTN_MLA", _16_BIT)
            yield Backend("FLASHMLA", FP8, 64)
    yield Backend("TRITON_MLA", _16_BIT if gpu in WITHOUT_FP8 else _16_BIT | FP8)


def _for_sparse_mla(view: View, mixer: LatentAttention) -> Iterator[Backend]:
    gpu, heads = view.gpu.architecture, mixer.heads // view.tp
    if gpu == "hopper":
        yield Backend("FLASH_ATTN_MLA_SPARSE", _16_BIT, 64, dcp=False)
        yield Backend("FLASHMLA_SPARSE", {"bf16"}, 64)
        yield Backend("FLASHMLA_SPARSE", {"fp8", "fp8_ds_mla"}, 64, packs=True, stride_rows=64)
        yield Backend("FLASHINFER_MLA_SPARSE_SM90", {"fp8_e4m3"}, 64, dcp=False)
    if gpu == "blackwell":
        if heads > 16:
            yield Backend("FLASHMLA_SPARSE", {"bf16"}, 64)
        if view.pcp == 1 or view.dcp == 1:
            if heads * view.dcp in (8, 16, 32, 64):
                yield Backend("FLASH_ATTN_MLA_SPARSE_FA4", {"bf16"}, 64, stride_rows=64)
            yield Backend("FLASHINFER_MLA_SPARSE", _16_BIT | FP8, 64, stride_rows=32)
        yield Backend("FLASHMLA_SPARSE", {"bf16", "fp8", "fp8_ds_mla", "nvfp4_ds_mla"}, 64, packs=True)
    if gpu == "blackwell-rtx":
        yield Backend("FLASHINFER_MLA_SPARSE_SM120", FP8 | {"fp8_ds_mla"}, 64, dcp=False, packs=True)


@once_per_spec
def as_served(view: View, rules: Rules) -> View:
    """The deployment with the dtypes that vLLM picks for it."""
    if (dtype := _model_dtype(view)) != view.model.dtype:
        notes = [note for note in view.model.notes if note != FP32_NOTE]
        view = view.replace(model=view.model.replace(dtype=dtype, notes=notes))
    if (kv_dtype := _kv_dtype(view, rules)) != view.kv_dtype:
        view = view.replace(kv_dtype=kv_dtype)
    if view.has_sparse_mla and view.kv.name in FP8 and (backend := main_backend(view, rules)).name:
        return view.replace(kv_dtype="fp8_ds_mla" if backend.packs else "fp8_e4m3")
    return view


def _model_dtype(view: View) -> str:
    if "fp32" in (view.weight_dtype, view.kv_dtype):
        return "fp32"
    if view.gpu.architecture == "turing":  # which has no bf16
        return "fp16"
    if view.weight_dtype in _16_BIT and not is_quantized(view.model):
        return view.weight_dtype
    return "bf16" if view.model.dtype == "fp32" else view.model.dtype


def _kv_dtype(view: View, rules: Rules) -> str:
    """What vLLM makes of `kv_dtype`, before it picks a backend."""
    model, gpu, given = view.model, view.gpu.architecture, view.kv_dtype
    if model.family == "falcon" and given in KV_DTYPES - _16_BIT:  # its layers are never told of the flag
        return "auto"
    if view.has(CompressedAttention) and (given == "auto" or given.startswith("fp8")):
        return "fp8_ds_mla"
    if not view.has_sparse_mla or given not in (("auto", "bf16") if model.family == "deepseek_v32" else ("auto",)):
        return given
    if given == "auto" and model.quant_method == "modelopt" and model.kv_dtype == "fp8":
        return "fp8_e4m3"
    if gpu == "blackwell" and model.family == "glm_moe_dsa" and rules.glm_defaults_to_fp8_kv:
        return "fp8_e4m3"
    return "fp8_ds_mla" if gpu == "blackwell-rtx" else given
