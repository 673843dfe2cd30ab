"""How wide a weight or a cached value is, scales included."""

import functools
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import BeforeValidator

from .._core.arguments import naming, single
from .._core.dimensions import Bytes, Constant
from .._core.errors import KvmathError, one_of, shown
from .spec import ReadBy, Spec, Whole, real_between

_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4}

_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_SPELLINGS |= {"f16": "fp16", "f32": "fp32"}
# Methods and loose names, with the formats that they usually stand for.
_MEANT = {
    **dict.fromkeys(("awq", "w4a16", "nf4"), ("int4",)),
    **dict.fromkeys(("fp4", "w4a4"), ("nvfp4", "mxfp4")),
    **{"gptq": ("int4", "int8"), "w8a8": ("fp8", "int8"), "gguf": ("q4_k", "q8_0")},
}
_WEIGHTS: dict[str, dict[str, Any]] = {
    **{name: {"bits": _BITS[name]} for name in ("fp32", "bf16", "fp16")},
    "fp8": {"bits": 8, "scale_bits": 32, "group": 128 * 128, "compute": "fp8"},
    "int8": {"bits": 8, "scale_bits": 16, "compute": "int8"},
    "int4": {"bits": 4, "scale_bits": 16, "group": 128},
    "nvfp4": {"bits": 4, "scale_bits": 8, "group": 16, "compute": "fp4"},
    "mxfp4": {"bits": 4, "scale_bits": 8, "group": 32, "compute": "fp4"},
}
# llama.cpp's block types: the weights in a block, and its bytes. From GGML_QUANT_SIZES in the gguf package.
_GGML_BLOCKS = {
    **{"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "iq4_nl": (32, 18)},
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
    **{"iq1_s": (256, 50), "iq1_m": (256, 56), "iq2_xxs": (256, 66), "iq2_xs": (256, 74), "iq2_s": (256, 82)},
    **{"iq3_xxs": (256, 98), "iq3_s": (256, 110), "iq4_xs": (256, 136), "tq1_0": (256, 54), "tq2_0": (256, 66)},
}
_GGML_WIDTHS = {name: size / weights for name, (weights, size) in _GGML_BLOCKS.items()}
# vLLM's TurboQuant presets: the bits of a key and of a value. From its `quantization/turboquant/config.py`.
TURBOQUANT = {
    "turboquant_k8v4": (8, 4),
    "turboquant_4bit_nc": (4, 4),
    "turboquant_k3v4_nc": (3, 4),
    "turboquant_3bit_nc": (3, 3),
}
_KV_WIDTHS = {
    **{name: sum(bits) / 16 for name, bits in TURBOQUANT.items()},
    **{name: width for name, width in _GGML_WIDTHS.items() if _GGML_BLOCKS[name][0] == 32},
    **{name: _BITS[name] / 8 for name in ("fp32", "bf16", "fp16", "fp8", "int8")},
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), 1),
    **{"fp8_per_token_head": 1, "int8_per_token_head": 1, "int4_per_token_head": 1 / 2},
    **{"int4": 1 / 2 + 2 / 128, "nvfp4": 1 / 2 + 1 / 16, "nvfp4_ds_mla": 1 / 2 + 1 / 16, "mxfp4": 1 / 2 + 1 / 32},
}
# Kernels quantise the query to suit these caches. They widen every other format to 16 bits.
MULTIPLIED_IN_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "nvfp4")


def width_of(dtype: str) -> Bytes:
    """Of one bare value, with no scales."""
    return Constant(_BITS[dtype] / 8, "B")


ACTIVATION = width_of("bf16")  # activations, queries and outputs travel in 16 bits


def _dtype_name(argument: str, given: object, known: list[str]) -> str:
    if not isinstance(given, str):
        with naming(argument):
            raise KvmathError(f"needs a name such as 'fp8' or a width such as '4 bit', not {shown(given)}")
    if given.strip()[:1].isdigit():
        bits = 8 * single(argument, given.replace("-", " "), "B")
        if not 1 <= bits <= 64:
            raise KvmathError(f"{argument or 'a dtype'} is from 1 to 64 bits, not {shown(given)}")
        return f"{bits:g} bit"
    word = given.strip().lower().removeprefix("torch.")
    if word[:4] in known and word[4:] in ("_s", "_m", "_l", "_xl"):
        raise KvmathError(
            f"{argument or 'dtype'} {shown(given)} is llama.cpp's name for a mix of block types; give its main type, "
            f"{word[:4]!r}, or the file's mean width, such as '4.9 bit'"
        )
    if meant := [name for name in _MEANT.get(word, ()) if name in known]:
        raise KvmathError(f"{argument or 'dtype'} {shown(given)} names no one format; write {' or '.join(meant)}")
    return one_of(argument or "dtype", _SPELLINGS.get(word, word), known)


def weight_dtype_name(given: object, argument: str = "weight_dtype") -> str:
    return _dtype_name(argument, given, ["auto", *_WEIGHTS, *_GGML_WIDTHS])


def kv_dtype_name(given: object, argument: str = "kv_dtype") -> str:
    return _dtype_name(argument, given, ["auto", *_KV_WIDTHS])


def float_dtype_name(given: object) -> str:
    name = _dtype_name("", given, ["fp32", "bf16", "fp16"])
    return one_of("dtype", name, ["fp32", "bf16", "fp16"])


def compute_dtype_name(given: object, argument: str = "dtype") -> str:
    """The kind of tensor-core peak that a dtype multiplies at."""
    word = given.strip().lower() if isinstance(given, str) else ""
    return one_of(argument, (_SPELLINGS | {"nvfp4": "fp4", "mxfp4": "fp4"}).get(word, given), _BITS)


FloatDtype: TypeAlias = Annotated[str, ReadBy(float_dtype_name)]
KvDtype: TypeAlias = Annotated[str, ReadBy(lambda given: kv_dtype_name(given, ""))]
ComputeDtype: TypeAlias = Annotated[str, ReadBy(compute_dtype_name)]


class WeightFormat(Spec):
    """`bits` a weight, and `scale_bits` (a zero point too) for each `group` of weights, or for each row if None.

    `compute` is the dtype of the activations that it multiplies; None means 16 bits.
    """

    bits: Annotated[float, real_between(1, 64)]
    scale_bits: Annotated[float, real_between(0, 128)] = 0
    group: Whole | None = None
    compute: ComputeDtype | None = None

    @functools.cached_property
    def width(self) -> Bytes:
        return Constant((self.bits + (self.scale_bits / self.group if self.group else 0)) / 8, "B")

    @functools.cached_property
    def row_scale(self) -> Bytes:
        return Constant(0 if self.group else self.scale_bits / 8, "B")

    def short_name(self) -> str | None:
        return next((name for name in _WEIGHTS if weight_format(name) == self), None)


@functools.lru_cache(256)
def weight_format(name: str) -> WeightFormat:
    if name in _GGML_WIDTHS:
        return WeightFormat(bits=8 * _GGML_WIDTHS[name])
    return WeightFormat(**_WEIGHTS.get(name) or {"bits": float(name.split()[0])})


def _named_format(given: object) -> object:
    return weight_format(_dtype_name("", given, [*_WEIGHTS, *_GGML_WIDTHS])) if isinstance(given, str) else given


Format: TypeAlias = Annotated[WeightFormat, BeforeValidator(_named_format)]


class KvFormat(NamedTuple):
    name: str
    width: Bytes
    head_scales: Bytes  # for each token and KV head


@functools.lru_cache(256)
def kv_format(name: str) -> KvFormat:
    width = _KV_WIDTHS.get(name) or float(name.split()[0]) / 8
    scales = 8 if name.endswith("per_token_head") else 0
    if name in TURBOQUANT:  # a value has a 16-bit scale and zero, and a key that is not FP8 has its norm
        scales = 4 if TURBOQUANT[name][0] == 8 else 6
    return KvFormat(name, Constant(width, "B"), Constant(scales, "B"))
