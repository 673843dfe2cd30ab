"""What an engine's kernels add to a checkpoint's weights as they load them."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.dimensions import Bytes, Constant, Count
from .._core.terms import add_up, ceil_div, folded, formula, largest_of, plain, total
from ..formulas.weights import layer_blocks
from ..specs.dtypes import ACTIVATION, WeightFormat
from ..specs.layers.attention import LatentAttention
from ..specs.model import Model, layer_groups, weight_format_of
from ..specs.spec import once_per_spec
from ..specs.view import Stage, View

_FP32_SCALE = Constant(4 / 32, "B")  # for each weight: MXFP4 has a scale for every 32
_ROCM_EXPERT_GROWTH = 0.4  # Qwen3-VL-30B's 54 GiB of 16-bit experts took 75 on an MI300X


class Tiles(NamedTuple):
    """The multiples to which an MXFP4 kernel rounds an expert's shapes. These are Marlin's."""

    width: int = 128  # of one GPU's slice
    inputs: int = 256
    outputs: int = 256


_MARLIN = Tiles()


@formula
def _growth(size: Count, tile: Count) -> Count:
    return ceil_div(size, tile) * tile / size


@formula
def _padding(experts: Bytes, width_growth: Count, input_growth: Count, output_growth: Count) -> Bytes:
    """Two of an expert's three matrices take the input, and one gives the output."""
    return experts * (width_growth * (2 * input_growth + output_growth) / 3 - 1)


@formula
def _absorbed_copies(heads: Count, tp: Count, kv_rank: Count, nope_dim: Count, value_dim: Count) -> Bytes:
    """MLA decodes with a 16-bit copy of a quantised `kv_b_proj`."""
    return heads / tp * kv_rank * (nope_dim + value_dim) * ACTIVATION


@once_per_spec
def repacking(view: View, tiles: Tiles = _MARLIN, fp32_scales: bool = False, always_copies: bool = False) -> Bytes:
    """On one GPU of the stage where it is most.

    With `fp32_scales`, MXFP4 experts also keep their scales in fp32. With `always_copies`, MLA copies a 16-bit
    `kv_b_proj` too.
    """

    def on_stage(stage: Stage) -> Bytes:
        each = {place: _added(view, place, tiles, fp32_scales, always_copies) for place in stage.layers}
        added = [count * size for place, count in stage.layers.items() for size in each[place]]
        return total(added) if added else Constant(0, "B")

    return folded(
        "repacking", "B", largest_of("repacking", "B", {stage.name: on_stage(stage) for stage in view.stages})
    )


def _added(view: View, place: int, tiles: Tiles, fp32_scales: bool, always_copies: bool) -> Iterator[Bytes]:
    """To one layer of a group."""
    mixer, experts = view.groups[place].mixer, view.groups[place].experts
    if isinstance(mixer, LatentAttention) and (always_copies or _format(view, place, "mixer", "kv_b_proj").bits < 16):
        yield _absorbed_copies(mixer.heads, view.tp, mixer.kv_rank, mixer.nope_dim, mixer.value_dim)
    if experts and _is_mxfp4(_format(view, place, "experts", "down_proj")):
        one = layer_blocks(view.model, view.weight_dtype, view.tp)[place]["experts"]
        held, hidden = view.expert_slots(experts) / view.expert_gpus, experts.input_width(view.hidden)
        parts = {
            "padding": _padding(
                held * one.bytes,
                _growth(experts.width if view.ep else experts.width / view.expert_gpus, tiles.width),
                _growth(hidden, tiles.inputs),
                _growth(hidden, tiles.outputs),
            )
        }
        if fp32_scales:
            parts["fp32_scales"] = held * one.parameters * _FP32_SCALE
        yield add_up("added_to_experts", "B", parts)


@once_per_spec
def repacking_uncertainty(view: View, tiles: Tiles = _MARLIN) -> tuple[float, float]:
    """How many bytes fewer, and how many more, another release's or another vendor's kernels may load."""
    view = view.untraced()
    blocks = layer_blocks(view.model, view.weight_dtype, view.tp)
    fewer, more = plain(repacking(view, tiles) - repacking(view, Tiles(128, 128, 128))), 0.0
    for place, group in enumerate(view.groups):
        if not group.experts:
            continue
        stored = _format(view, place, "experts", "down_proj")
        slots = view.expert_slots(group.experts)
        size = plain(group.count * slots * blocks[place]["experts"].bytes) / view.expert_gpus / view.pp
        if view.gpu.vendor == "amd" and (stored.bits >= 16 or _is_mxfp4(stored)):
            more += _ROCM_EXPERT_GROWTH * size
        elif stored.bits < 16:
            more += (0.01 if stored.bits >= 8 else 0.03) * size
    return max(fewer, 0), more


def _format(view: View, place: int, block: str, name: str) -> WeightFormat:
    return _format_in(view.deployment.model, view.weight_dtype, place, block, name)


@once_per_spec
def _format_in(model: Model, weight_dtype: str, place: int, block: str, name: str) -> WeightFormat:
    """Kept on the model, which all the layouts of a plan share."""
    group = layer_groups(model, mtp=True)[place]
    matrix = next(matrix for matrix in group.blocks(1)[block] if matrix.name == name)
    return weight_format_of(model, group, block, matrix, weight_dtype)


def _is_mxfp4(stored: WeightFormat) -> bool:
    return (stored.bits, stored.scale_bits, stored.group) == (4, 8, 32)
