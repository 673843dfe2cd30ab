"""One operation on the roofline.

    bandwidth floor = bytes / bandwidth
    floor           = max(flops / peak, bytes / bandwidth)
    intensity       = flops / bytes

Source: "How to Scale Your Model" (jax-ml.github.io/scaling-book), the chapter on inference.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from .._core.arguments import Counts, Measure, counts, magnitude
from .._core.calls import Call
from .._core.dimensions import (
    Bytes,
    BytesPerSecond,
    Constant,
    Count,
    Flops,
    FlopsPerByte,
    FlopsPerSecond,
    Seconds,
    Tokens,
    TokensPerSecond,
)
from .._core.errors import KvmathError, shown, suggestion
from .._core.terms import called, formula, maximum, minimum, named, plain, ratio, word_where
from .._core.units import Quantity
from ..specs import catalogue
from ..specs.dtypes import compute_dtype_name, weight_dtype_name, weight_format, width_of
from ..specs.hardware import Hardware
from ..specs.hardware_views import GpuView, TierView
from ..specs.loading import Source, load_hardware, load_tier
from ..specs.tier import Tier
from .records import Op

MULTIPLY_ADD = Constant(2, "FLOP/token")


@formula
def transfer_floor(bytes: Bytes, bandwidth: BytesPerSecond) -> Seconds:
    return bytes / bandwidth


@formula
def _floor(flops: Flops, peak: FlopsPerSecond, bytes: Bytes, bandwidth: BytesPerSecond) -> Seconds:
    return maximum(flops / peak, bytes / bandwidth)


@formula
def intensity(flops: Flops, bytes: Bytes) -> FlopsPerByte:
    return ratio(flops, bytes)


@formula
def ridge(peak: FlopsPerSecond, bandwidth: BytesPerSecond) -> FlopsPerByte:
    return peak / bandwidth


@formula
def matmul_flops(tokens: Tokens, parameters: Count) -> Flops:
    return MULTIPLY_ADD * parameters * tokens


@formula
def throughput(tokens: Tokens, time: Seconds) -> TokensPerSecond:
    return tokens / time


@formula
def _flops(m: Count, n: Count, k: Count) -> Flops:
    return Constant(2, "FLOP") * m * n * k


@formula
def _bytes(m: Count, n: Count, k: Count, width: Bytes, weight_width: Bytes) -> Bytes:
    return m * k * width + k * n * weight_width + m * n * width


class Work:
    """Arithmetic and HBM traffic on one GPU."""

    __slots__ = ("bandwidth", "bytes", "dtype", "floor", "flops", "peak")

    def __init__(self, flops: Flops, peak: FlopsPerSecond, bytes: Bytes, bandwidth: BytesPerSecond, dtype: str) -> None:
        self.flops, self.peak, self.bytes, self.bandwidth, self.dtype = flops, peak, bytes, bandwidth, dtype
        self.floor = _floor(flops, peak, bytes, bandwidth)

    @property
    def compute_time(self) -> Seconds:
        return self.flops / self.peak

    @property
    def memory_time(self) -> Seconds:
        return self.bytes / self.bandwidth

    @property
    def intensity(self) -> FlopsPerByte:
        return intensity(self.flops, self.bytes)

    @property
    def bound(self) -> Any:
        return word_where(plain(self.compute_time) > self.memory_time, "compute", "memory")


class Repeated(Work):
    """The same work so many `times`. On a grid that is one multiplication, and its other figures wait to be read."""

    def __init__(self, once: Work, times: Count) -> None:
        self.peak, self.bandwidth, self.dtype, self.floor = once.peak, once.bandwidth, once.dtype, times * once.floor
        self._once, self._times = once, times

    @functools.cached_property
    def flops(self) -> Flops:  # type: ignore[override]
        return self._times * self._once.flops

    @functools.cached_property
    def bytes(self) -> Bytes:  # type: ignore[override]
        return self._times * self._once.bytes


class Transfer:
    """Bytes that one GPU sends or receives over a link."""

    __slots__ = ("bytes", "floor")
    flops, intensity, bound, dtype = Constant(0, "FLOP"), Constant(0, "FLOP/B"), "link", None

    def __init__(self, bytes: Bytes, floor: Seconds) -> None:
        self.bytes, self.floor = bytes, floor


@formula
def _tier_bandwidth(bandwidth_per_gpu: BytesPerSecond, total_bandwidth: BytesPerSecond, gpus: Count) -> BytesPerSecond:
    return minimum(bandwidth_per_gpu, total_bandwidth / gpus)


def tier_bandwidth(tier: TierView, gpus: Count) -> BytesPerSecond:
    """What each of `gpus` gets."""
    if tier.total_bandwidth is None:
        return tier.bandwidth_per_gpu
    return _tier_bandwidth(tier.bandwidth_per_gpu, tier.total_bandwidth, gpus)


def ridge_point(hardware: Hardware | Source, *, dtype: str = "bf16") -> Quantity:
    """The intensity above which an op is compute-bound: dense peak / bandwidth.

    >>> ridge_point("h100")
    295 FLOP/B
    """
    return Call(_ridge, {"gpu": GpuView.of(load_hardware(hardware)), "dtype": dtype}, {}).as_quantity("FLOP/B")


def _ridge(*, gpu: GpuView, dtype: str) -> FlopsPerByte:
    return named("ridge_point", "FLOP/B", ridge(gpu.peak(dtype), gpu.bandwidth))


def bandwidth_floor(size: Measure, over: Measure | Hardware | Tier | Source) -> Quantity:
    """The least time to move `size` over a bandwidth, a GPU's HBM or one GPU's link to a tier.

        bandwidth_floor = size / bandwidth

    A decode step reads its weights and KV once, so with those as `size` this bounds its time. A tier's latency is left
    out; `lookup_floor` counts it.

    >>> bandwidth_floor("10 GiB", "4 TB/s")
    2.68 ms

    Source: "How to Scale Your Model" (jax-ml.github.io/scaling-book), the chapter on inference.
    """
    numbers = {"size": magnitude("size", size, "B", zero=True), "over": bandwidth_of(over)}
    return Call(_moved, {}, numbers, {"size": size}).as_quantity("s")


def _moved(*, size: Bytes, over: BytesPerSecond) -> Seconds:
    return named("bandwidth_floor", "s", transfer_floor(size, called("bandwidth", "B/s", over)))


def bandwidth_of(over: object) -> BytesPerSecond:
    """`over` in B/s. Of hardware, that is its HBM."""
    spec = spec_named(over)
    if isinstance(spec, Tier):
        return tier_bandwidth(TierView.of(spec), 1)
    if isinstance(spec, Hardware):
        return GpuView.of(spec).bandwidth
    rate: BytesPerSecond = magnitude("over", over, "B/s")
    return rate


def spec_named(over: object) -> object:
    is_name = isinstance(over, str) and (over.strip()[:1].isalpha() or over.lower().endswith((".yaml", ".yml")))
    if not is_name and not hasattr(over, "__fspath__"):
        return over
    if catalogue.find("tier", name := str(over)):
        return load_tier(name)
    if not catalogue.find("hardware", name) and not os.path.exists(os.path.expanduser(name)):
        rate = "give a rate, such as '450 GB/s' or load_hardware('h100').link_bandwidth"
        advice = suggestion(name, [*catalogue.entries("hardware"), *catalogue.entries("tier")], rate)
        raise KvmathError(f"over: {shown(name)} is no file, GPU or tier; {advice}")
    try:
        return load_hardware(name)
    except KvmathError as error:
        try:
            return load_tier(name)
        except KvmathError:
            raise error from None


def token_rate(time: Measure, *, tokens: Counts = 1) -> Quantity:
    """Tokens a second, when `tokens` take `time`.

    >>> token_rate("4.79 ms")
    209 token/s
    """
    numbers = {"time": magnitude("time", time, "s"), "tokens": counts("tokens", tokens)}
    return Call(_rate, {}, numbers, {"time": time}).as_quantity("token/s")


def _rate(*, time: Seconds, tokens: Tokens) -> TokensPerSecond:
    return throughput(tokens, time)


def roofline(hardware: Hardware | Source, *, flops: Measure, bytes: Measure, dtype: str = "bf16") -> Op:
    """Any op on a GPU's roofline: floor = max(flops / peak, bytes / bandwidth).

    >>> roofline("h100", flops="1 TFLOP", bytes="10 GB").bound
    'memory'
    """
    gpu = load_hardware(hardware)
    numbers = {"flops": magnitude("flops", flops, "FLOP", zero=True), "bytes": magnitude("bytes", bytes, "B")}
    specs = {"gpu": GpuView.of(gpu), "dtype": compute_dtype_name(dtype)}
    return Op(Call(_roofline, specs, numbers, {"flops": flops, "bytes": bytes}), f"Roofline on {gpu.name or 'a GPU'}")


def _roofline(*, gpu: GpuView, dtype: str, flops: Flops, bytes: Bytes) -> Work:
    return Work(flops, gpu.peak(dtype), bytes, gpu.bandwidth, dtype)


def matmul(
    hardware: Hardware | Source,
    *,
    m: Counts,
    n: Counts,
    k: Counts,
    dtype: str = "bf16",
    weight_dtype: str | None = None,
) -> Op:
    """An m x k input times a k x n weight: 2mnk FLOPs, with all three matrices crossing HBM once.

    The input and the output are in `dtype`, and so is the weight unless `weight_dtype` says otherwise.

    >>> matmul("h100", m=64, n=4096, k=4096).intensity
    62.1 FLOP/B
    """
    gpu = load_hardware(hardware)
    stored = "auto" if weight_dtype is None else weight_dtype_name(weight_dtype)
    numbers = {"m": counts("m", m), "n": counts("n", n), "k": counts("k", k)}
    specs = {"gpu": GpuView.of(gpu), "dtype": compute_dtype_name(dtype), "weight_dtype": stored}
    return Op(Call(_matmul, specs, numbers), f"Matmul on {gpu.name or 'a GPU'}")


def _matmul(*, gpu: GpuView, dtype: str, weight_dtype: str, m: Count, n: Count, k: Count) -> Work:
    width = width_of(dtype)
    size = _bytes(m, n, k, width, width if weight_dtype == "auto" else weight_format(weight_dtype).width)
    return _roofline(gpu=gpu, dtype=dtype, flops=_flops(m, n, k), bytes=size)
