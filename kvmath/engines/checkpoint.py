"""What both engines share: a checkpoint whose weights are the deployment's, its slices, and a number of hosts."""

import re
from collections.abc import Iterator

from ..specs.dtypes import weight_format
from ..specs.model import LayerGroup, is_quantized
from ..specs.view import View

FLOATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # as `--dtype` spells them
FP8 = {"fp8", "fp8_e4m3"}
FIRST_HOST = "FIRST_HOST_IP"
NNODES_NOTE = (
    f"A line with --nnodes is for the first host; put its address for {FIRST_HOST}. "
    "Run it on each other host too, with that host's --node-rank"
)
_FP8_BLOCK = 128  # block FP8 has a scale for each square of this side
PLACEHOLDER = re.compile(r"YOUR_(?:(\w+?)_)?CHECKPOINT_OF_(.+)")


def quantizes_on_load(view: View) -> bool:
    """Both engines cast an unquantised checkpoint to fp8 or another float. Other formats need one of their own."""
    return view.weight_dtype in ("fp8", *FLOATS) and not is_quantized(view.model)


def checkpoint_of(view: View) -> str:
    model, dtype = view.model, view.weight_dtype
    same_weights = dtype == "auto" or quantizes_on_load(view) or model.weight_dtype == weight_format(dtype)
    if not (model.checkpoint and same_weights):
        return placeholder(dtype, model.name or "model")
    return f"./{model.checkpoint}" if model.checkpoint.startswith("-") else model.checkpoint


def placeholder(weight_dtype: str, model: str) -> str:
    dtype = "" if weight_dtype == "auto" else weight_dtype.upper().replace(" ", "") + "_"
    return f"YOUR_{dtype}CHECKPOINT_OF_{model}"


def checkpoint_notes(view: View) -> Iterator[str]:
    for served in filter(None, (view, view.drafter)):
        if PLACEHOLDER.fullmatch(name := checkpoint_of(served)):
            weights = "that model's" if served.weight_dtype == "auto" else served.weight_dtype
            yield f"Replace {name} with a checkpoint that has {weights} weights."


def scale_group(view: View, group: LayerGroup, block: str, methods: tuple[str, ...] = ("awq",)) -> int:
    """The weights along a row that share a scale, which no slice may part: of block FP8, and of these `methods`."""
    stored = group.formats.get(block, view.model.weight_dtype)
    if view.weight_dtype != "auto" or not (stored and stored.group):
        return 1
    return _FP8_BLOCK if stored.group == _FP8_BLOCK**2 else stored.group if view.model.quant_method in methods else 1


def hosts(view: View) -> int:
    """The fewest for one server. Each has as many GPUs as the others, and whole DP ranks or a part of one."""
    rank = view.tp * view.pp * view.pcp
    gpus = rank * view.ranks
    local = max(n for n in range(1, view.gpus_per_host + 1) if gpus % n == 0 and (n % rank == 0 or rank % n == 0))
    return gpus // local
