"""What SGLang chooses for a deployment: its batch, its dtypes and the share of memory that is static.

Source: `arg_groups/memory_hook.py` of 1.0.1, and `server_args.py` of 0.4.6 and 0.5.10.
"""

import re
from typing import Any

from ..._core.errors import KvmathError, shown
from ..._core.terms import if_at_most, plain
from ...specs.deployment import USUAL_UTILIZATION
from ...specs.layers.attention import CompressedAttention, LatentAttention
from ...specs.layers.recurrent import Kda, Recurrent
from ...specs.spec import once_per_spec
from ...specs.view import EngineArgs, View
from ..checkpoint import FP8
from .families import has, takes_media, vision_factor
from .flags import Flags, attention_ranks, flags_of

OLDEST, NEWEST = (0, 4), (1, 0)
Release = tuple[int, int]

AITER_CONTEXT = 8192  # tokens, beyond which AITER's workspace takes from the static share
_DRIVER_MIB = 500  # nvidia-smi, which SGLang asks, counts what the driver keeps
_USUAL_VISION_FACTOR = 0.91  # for a tower that is not known; they get from 0.76 to 1
_PREFILL_GRAPHS = {2048: 42, 4096: 50, 8192: 58, 16384: 74}  # the sizes captured up to a chunk


def release_of(version: object) -> Release:
    if version is None:
        return NEWEST
    found = re.fullmatch(r"v?(\d)\.(\d{1,3})(\D.*)?", version.strip().lower()) if isinstance(version, str) else None
    if not found or (int(found[1]), int(found[2])) < OLDEST:
        raise KvmathError(f"version: needs a release of SGLang from '0.4' on, such as '1.0', not {shown(version)}")
    return int(found[1]), int(found[2])


@once_per_spec
def as_served(view: View) -> View:
    """With the dtypes that SGLang picks: 16 bits for an fp32 checkpoint, fp32 states, and sparse attention's rows."""
    model, kv, blackwell = view.model, view.kv_dtype, view.gpu.architecture == "blackwell"
    if ("fp32" in (view.weight_dtype, kv)) != (model.dtype == "fp32"):  # it runs in fp32 only if asked, and then wholly
        model = model.replace(dtype="bf16" if model.dtype == "fp32" else "fp32")
    if any(isinstance(mixer, Recurrent) and not mixer.state_dtype for mixer in view.mixers):
        layers = [
            group.replace(mixer=group.mixer.replace(state_dtype="fp32"))
            if isinstance(group.mixer, Recurrent)
            else group
            for group in model.layers
        ]
        model = model.replace(layers=tuple(layers))
    fp8 = view.kv.name in FP8
    if view.has(CompressedAttention) and (fp8 or kv == "auto"):
        kv = "fp8_ds_mla"
    elif view.has_sparse_mla and (fp8 or (kv == "auto" and blackwell)):
        kv = "fp8_e4m3" if blackwell or view.gpu.vendor == "amd" else "fp8_ds_mla"
    return view if model is view.model and kv == view.kv_dtype else view.replace(model=model, kv_dtype=kv)


def chunk_and_graph_batch(view: View, release: Release) -> tuple[int, int]:
    """The tokens of a prefill step, over all attention ranks, and the largest decode batch that has a CUDA graph."""
    gib, wide = _total_mib(view) / 1024, view.tp * attention_ranks(view) >= 4
    if gib < 20:
        return 2048, 8
    if gib < 35 and release < NEWEST:
        return 2048, 80 if wide else 24
    if gib < 60:
        return 4096, 160 if wide else 32 if release < NEWEST else 128
    return (8192, 512 if wide else 256) if gib < 160 else (16384, 512)


def request_limit(view: View) -> int | None:
    """On a rank, where the default does not follow from the pool."""
    limit = 256 if view.has(CompressedAttention) else 48 if view.draft_tokens else None
    return limit and max(1, limit // attention_ranks(view))


def static_fraction(view: View, release: Release, args: EngineArgs, context: Any) -> Any:
    """A utilisation other than kvmath's default stands for `mem_fraction_static`."""
    given = args.mem_fraction_static or (view.utilization != USUAL_UTILIZATION and view.utilization)
    fraction = given or _default_fraction(view, release, args)
    return fraction * if_at_most(context, AITER_CONTEXT, 1, 0.85) if uses_aiter(view) else fraction


def uses_aiter(view: View) -> bool:
    """Whether AMD's AITER is the attention backend. It keeps a workspace outside the static share."""
    if backend := flags_of(view).attention_backend:
        return backend == "aiter"
    if view.gpu.vendor != "amd" or view.has_sparse_mla or view.has(CompressedAttention):
        return False
    return all(mixer.heads // view.tp in (16, 128) for mixer in view.mixers if isinstance(mixer, LatentAttention))


def _total_mib(view: View) -> float:
    return float(plain(view.gpu.memory)) / 2**20 + (0 if view.gpu.vendor == "amd" else _DRIVER_MIB)


def _default_fraction(view: View, release: Release, args: EngineArgs) -> float:
    total, ranks = _total_mib(view), attention_ranks(view)
    gpus = view.tp * ranks * view.pp
    if release == OLDEST:
        small = next((share for least, share in ((16, 0.79), (8, 0.81), (4, 0.85), (2, 0.87)) if gpus >= least), 0.88)
        return small if total <= 81920 else 1 - 13 * 1024 / total

    flags = flags_of(view) if release >= NEWEST else Flags()  # none bore on it before
    chunk, batch = chunk_and_graph_batch(view, release)
    chunk = args.max_num_batched_tokens * ranks if args.max_num_batched_tokens else chunk
    role, deepep = flags.disaggregation_mode, flags.moe_a2a_backend == "deepep"
    if release >= NEWEST and args.max_num_seqs:
        batch = args.max_num_seqs
    tokens = batch * (ranks if args.max_num_seqs else 1) * (view.draft_tokens + 1) if role == "decode" else chunk
    reserve = 512 + 1.5 * max(tokens, 2048) + 128 * gpus  # MiB
    decode_graphs = role != "prefill" and not args.enforce_eager
    if decode_graphs:
        reserve += 2 * batch
    if ranks > 1 and role != "prefill":
        reserve += (4.5 if batch > 300 else 3) * batch * ranks
    if role != "decode" and not args.enforce_eager and _has_prefill_graphs(view):
        graphs = next((sizes for most, sizes in _PREFILL_GRAPHS.items() if chunk // ranks <= most), 74)
        reserve += (1536 if view.has(LatentAttention) else 8 * graphs) + 1024 * deepep
    if total > 60 * 1024:
        reserve = max(reserve, 10 * 1024)
    reserve += 2048 * (deepep and decode_graphs) + 4096 * bool(view.draft_tokens and release < NEWEST)
    return max(0, round(1 - reserve / total, 3)) * (
        1 if role == "decode" else vision_factor(view) or _USUAL_VISION_FACTOR
    )


def _has_prefill_graphs(view: View) -> bool:
    if view.gpu.vendor == "amd" or view.pp > 1 or view.has(CompressedAttention, Kda):
        return False
    if view.gpu.architecture == "blackwell" and view.model.family in ("deepseek_v3", "kimi_k2"):
        return False
    return not takes_media(view) or has(view, "prefill graphs with towers")


def kept_for_media(view: View, release: Release) -> int:
    """The bytes that it takes from the pools for images' embeddings, or for passing them between processes."""
    if release < NEWEST or not takes_media(view):
        return 0
    shared = view.model.family.startswith("qwen3_vl") and view.gpu.architecture == "hopper"
    return (1024 if shared else 100) * 2**20
