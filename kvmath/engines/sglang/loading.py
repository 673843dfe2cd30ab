"""How the weights that SGLang has loaded when it sizes its pool differ from a deployment's share of the checkpoint."""

from ..._core.dimensions import Bytes
from ..._core.terms import plain, solved
from ...formulas.weights import end_blocks, layer_blocks
from ...specs.layers.attention import CompressedAttention
from ...specs.spec import once_per_spec
from ...specs.view import View
from ..checkpoint import scale_group
from ..repacking import Tiles, repacking
from .defaults import NEWEST, Release
from .families import has
from .flags import attention_ranks, draft_method, flags_of, mlp_slices


def added_on_load(view: View, release: Release, fp32_scales: bool | None = None) -> Bytes:
    """Before 1.0, the FP4 experts of DeepSeek-V4's FP8 checkpoint got fp32 scales on GPUs with no FP4."""
    widened = release < NEWEST if fp32_scales is None else fp32_scales
    widened = widened and view.has(CompressedAttention) and "fp4" not in view.gpu.peak_flops
    added, laid_out = repacking(view, Tiles(), widened, True), _laid_out(view.untraced(), release)
    return added + solved("own_layout", "B", laid_out, view.gpus, view.gpu.memory) if laid_out else added


@once_per_spec
def _laid_out(view: View, release: Release) -> float:
    """The bytes more, or fewer, on the fullest GPU."""
    model, tp, flags = view.model, view.tp, flags_of(view)

    def end(name: str, slices: int) -> float:
        return float(plain(end_blocks(model, slices)[name].bytes))

    def block(place: int, name: str, slices: int) -> float:
        return float(plain(layer_blocks(model, view.weight_dtype, slices)[place][name].bytes))

    whole = has(view, "whole embedding") or (view.shares_experts and has(view, "whole embedding under DP attention"))
    embedding = end("embedding", 1 if whole else tp)
    head = 0 if model.tied_embeddings else end("lm_head", tp if flags.enable_dp_lm_head else tp * attention_ranks(view))
    more = embedding - end("embedding", tp) + (head and head - end("lm_head", tp))
    if view.pp > 1 and has(view, "every stage has a head"):
        more += head
    if release >= NEWEST and draft_method(view) in ("eagle", "eagle3"):  # it frees the drafter's copies only afterwards
        more += embedding + (0 if view.drafter else head)
    pads = view.gpu.architecture == "blackwell" and has(view, "Blackwell pads FP8 experts") and not view.ep
    for place, layers in view.stages[-1].layers.items():
        group = view.groups[place]
        if group.mlp:
            more += plain(layers) * (block(place, "mlp", mlp_slices(view, group, flags)) - block(place, "mlp", tp))
        if group.experts and pads:
            padding = -(group.experts.width // view.expert_gpus) % scale_group(view, group, "experts")
            more += plain(layers) * group.experts.count * block(place, "experts", tp) * padding / group.experts.width
    return more
