"""The layouts and dtypes that vLLM runs. Every view here has the dtypes that it picks: see `as_served`."""

from collections.abc import Iterator

from ..._core.terms import plain
from ...formulas.hierarchy.hisparse import top_k
from ...formulas.hierarchy.placement import placement_of
from ...formulas.kv_cache import stage_caches
from ...specs.layers.attention import Attention, CompressedAttention, LatentAttention
from ...specs.layers.recurrent import DeltaNet, Mamba2
from ...specs.spec import once_per_spec, required
from ...specs.view import View
from ..checkpoint import scale_group
from .backends import KV_DTYPES, WITHOUT_FP8, as_cached, as_served, attends_within_images, backends, main_backend
from .versions import Rules

_MOST_HOT_ROWS = 32_768
_VOCAB_PADDING = 64
_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512
_VIDEO_TOKENS = 2496  # Gemma 4's longest: 32 frames of 78


@once_per_spec
def refusal(view: View, rules: Rules) -> str | None:
    """Why vLLM would stop before it sizes its pool, if it would."""
    checks = _checkpoint, _context_parallel, _kv_format, _splits, _slices, _whole_experts, _drafts_and_lora
    return next((reason for check in (*checks, _placement, _batch) for reason in check(view, rules)), None)


def _batch(view: View, rules: Rules) -> Iterator[str]:
    tokens, seqs = view.args.max_num_batched_tokens, view.args.max_num_seqs
    if tokens and seqs and tokens < seqs:
        yield f"max_num_batched_tokens must be at least max_num_seqs, {seqs:,}, not {tokens:,}"


@once_per_spec
def missing_backend(view: View, rules: Rules) -> str | None:
    if all(backends(view, rules)):
        return None
    works = [name for name in ("auto", "fp8") if all(backends(as_served(view.replace(kv_dtype=name), rules), rules))]
    advice = f"; try kv_dtype {works[0]}" if works else ""
    layout = " and DCP" if view.dcp > 1 else ""
    return f"no attention backend runs this model on {view.gpu.architecture} with {view.kv.name} KV{layout}{advice}"


def least_batch(view: View, rules: Rules) -> int:
    """A video that attends both ways cannot be cut into chunks, so the default batch grows to hold one."""
    video = rules.batch_holds_a_video and attends_within_images(view) and view.model.family != "gemma3"
    return _VIDEO_TOKENS if video else 1


def _checkpoint(view: View, rules: Rules) -> Iterator[str]:
    model, method = view.model, _quant_method(view)
    if model.drafter:
        yield "this is a drafter; give it as the draft_model of its target"
    if model.family == "jamba" and not rules.has_jamba:
        yield "it no longer has Jamba; try 0.34"
    if method == "fbgemm_fp8" and rules.was_run:
        yield "it has deprecated fbgemm_fp8 checkpoints; try another"
    if method == "gptq" and rules.was_run and model.weight_dtype and model.weight_dtype.bits < 4:
        yield "it takes GPTQ only in 4 or 8 bits"


def _quant_method(view: View) -> str:
    """Another `weight_dtype` means another checkpoint, of which nothing is known."""
    return view.model.quant_method if view.weight_dtype == "auto" else ""


def _kv_format(view: View, rules: Rules) -> Iterator[str]:
    kv, model = view.kv.name, view.model
    if kv not in KV_DTYPES:
        yield f"it has no {kv} KV format; try fp8, nvfp4, int8_per_token_head or int4_per_token_head"
    if kv == "fp8_e5m2" and "fp8" in (_quant_method(view), model.kv_dtype):
        yield "it takes no fp8_e5m2 KV with an fp8 checkpoint; try fp8"
    if not rules.was_run:
        return
    if kv in ("bf16", "fp16") and kv != model.dtype:
        yield f"a 16-bit KV must have the model's dtype, {model.dtype}; try auto"
    if view.has(CompressedAttention):  # its backend is fixed, and nothing checks it against the GPU until it runs
        if kv != "fp8_ds_mla":
            yield "compressed attention needs fp8 KV"
    elif reason := missing_backend(view, rules):
        yield reason


def _splits(view: View, rules: Rules) -> Iterator[str]:
    """What TP and PP cannot divide."""
    tp, vocab = view.tp, view.model.vocab
    if vocab and (vocab + -vocab % _VOCAB_PADDING) % tp:
        yield f"tp {tp} does not divide the vocabulary, padded to a multiple of {_VOCAB_PADDING}"
    for mixer in view.mixers:
        if isinstance(mixer, Mamba2) and mixer.groups > 1 and mixer.groups % tp:
            yield f"tp {tp} does not divide Mamba2's {mixer.groups} groups"
        if isinstance(mixer, DeltaNet) and mixer.key_heads % tp:
            yield f"tp {tp} does not divide the delta net's {mixer.key_heads} key heads"
        if isinstance(mixer, CompressedAttention) and mixer.o_groups % tp:
            yield f"tp {tp} does not divide the {mixer.o_groups} groups of the output projection"
        if isinstance(mixer, Attention) and tp > mixer.kv_heads and view.model.family == "gpt_oss":
            yield f"it does not copy gpt-oss's KV heads, so tp is at most {mixer.kv_heads}"
    for held in stage_caches(view).values() if view.pp > 1 else ():
        caches = [item.cache for item in held.caches]
        if {cache.window for cache in caches} != {cache.window for cache in caches if cache.stored}:
            yield f"pp {view.pp} would part layers from the cache that they share"


def _whole_experts(view: View, rules: Rules) -> Iterator[str]:
    gpus, redundant = view.expert_gpus, view.deployment.redundant_experts
    for experts in view.experts if view.ep else ():
        slots = experts.count + redundant
        if redundant and (short := -slots % gpus):
            yield f"{slots} experts do not fill {gpus} GPUs evenly; try redundant_experts={redundant + short}"
        if (redundant or gpus > slots) and view.model.family == "gpt_oss" and _quant_method(view) == "mxfp4":
            yield f"it cannot copy gpt-oss's MXFP4 experts, so it takes none redundant and at most {experts.count} GPUs"
    if redundant and gpus == 1:
        yield "redundant experts need more than one GPU"


def _slices(view: View, rules: Rules) -> Iterator[str]:
    """A GPU's slice of a feed-forward matrix must hold whole groups of weights, each with its own scale."""
    for group in view.model.layers:
        if group.experts and not view.ep and view.expert_gpus > 1:
            unit, ways = scale_group(view, group, "experts", ("awq", "gptq")), view.expert_gpus
            if _quant_method(view) in ("awq", "gptq"):  # Triton's kernels copy a scale to finer groups
                unit = min(unit, 32)
            elif view.gpu.architecture not in WITHOUT_FP8:
                unit = min(unit, rules.least_fp8_slice)
            if group.experts.width % (ways * unit):
                yield f"the {group.experts.width}-wide experts make no {ways} equal slices in steps of {unit}; try ep"
        # Shared experts are copied where DP ranks share whole experts, and DeepSeek-V4 pads its own.
        exempt = group.experts and ((view.ep and view.ranks > 1) or isinstance(group.mixer, CompressedAttention))
        if group.mlp and group.mlp.width and view.tp > 1 and not exempt:
            unit = scale_group(view, group, "mlp")
            if group.mlp.width % (view.tp * unit):
                yield f"the {group.mlp.width}-wide MLP makes no {view.tp} equal slices in steps of {unit}"


def _drafts_and_lora(view: View, rules: Rules) -> Iterator[str]:
    modules = sum(group.count for group in view.model.mtp_layers) if view.mtp else 0
    if view.mtp and view.model.family == "minimax_m2":
        yield "it cannot load MiniMax-M2's MTP layers; give a draft_model"
    if view.draft_tokens > modules > 0 and view.draft_tokens % modules:
        yield f"draft_tokens beyond the {modules} MTP layers must be a multiple of them"
    if view.draft_tokens and view.pcp > 1 and modules != 1:
        yield "PCP takes drafts only from a single MTP layer"
    if view.drafter and not view.drafter.model.drafter and view.drafter.model.vocab != view.model.vocab:
        yield "a whole model drafts only for a target with the same vocabulary"
    if (lora := view.deployment.lora) and lora.rank not in _LORA_RANKS:
        yield f"LoRA's rank must be one of {', '.join(map(str, _LORA_RANKS))}; smaller adapters load into a larger rank"
    if lora and view.pcp > 1:
        yield "PCP does not take LoRA"


def _context_parallel(view: View, rules: Rules) -> Iterator[str]:
    mixers = as_cached(view).mixers
    if view.pcp > 1 and not all(isinstance(mixer, LatentAttention) for mixer in mixers):
        yield "PCP is only for models whose every layer has MLA"
    if view.pcp > 1 and view.has_towers:
        yield "PCP takes no images or audio; try towers=False"
    if view.dcp == 1:
        return
    if (view.pcp == 1 or rules.pcp_shards_kv) and view.tp % view.dcp:
        yield f"dcp {view.dcp} must divide tp {view.tp}"
    if view.pcp > 1 and not rules.pcp_shards_kv:
        if view.dcp not in (view.pcp, view.tp * view.pcp):
            yield f"with PCP, dcp must be 1, pcp or tp x pcp, not {view.dcp}"
        if not view.has_sparse_mla:
            yield "PCP with DCP is only for sparse MLA"
    for mixer in mixers:
        if isinstance(mixer, CompressedAttention) or (isinstance(mixer, Attention) and (mixer.window or mixer.chunk)):
            yield "DCP does not take sliding windows or chunked layers"
        if isinstance(mixer, Attention) and required(mixer, "heads") // mixer.kv_heads % view.dcp:
            yield f"dcp {view.dcp} must divide the query heads of each KV head"
        if isinstance(mixer, LatentAttention) and main_backend(view, rules).name == "FLASHMLA_SPARSE":
            yield from _flashmla_dcp(view, rules, mixer.heads // view.tp)


def _flashmla_dcp(view: View, rules: Rules, heads: int) -> Iterator[str]:
    if view.pcp > 1 and view.kv.name != "fp8_ds_mla":
        yield "PCP with DCP needs fp8 KV"
    if view.kv.name == "bf16":
        if not rules.sparse_dcp_takes_16_bits:
            yield "DCP on FlashMLA's sparse backend needs fp8 KV"
    elif view.pcp == 1 and heads >= 32:
        yield "DCP on FlashMLA's sparse backend needs fewer than 32 heads on each GPU"
    elif heads <= rules.sparse_dcp_heads < heads * view.dcp_within_tp:
        yield f"DCP on FlashMLA's sparse backend gathers at most {rules.sparse_dcp_heads} heads"


def _placement(view: View, rules: Rules) -> Iterator[str]:
    placement = placement_of(view)
    if placement.stack:
        yield "it does not run on PIM"
    if placement.tier:
        if not rules.has_hisparse:
            yield "it has no HiSparse"
        if view.pp > 1 or view.dcp > 1:
            yield "HiSparse does not take PP or DCP"
        data_centre = view.gpu.vendor in (None, "nvidia") and view.gpu.architecture != "blackwell-rtx"
        if not (view.has_sparse_mla and data_centre):
            yield "HiSparse needs sparse MLA on an NVIDIA data-centre GPU"
        least = (1 + view.draft_tokens) * top_k(view)
        if not least <= plain(view.hot_rows) <= _MOST_HOT_ROWS:
            yield f"HiSparse's hot_rows must be from {least:,} to {_MOST_HOT_ROWS:,}"
