"""From the first word that comes to mind to kvmath's own. These are for errors to suggest; none is accepted."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

# Other words for a thing, and kvmath's: those of its functions, arguments, commands, flags and tiers alike.
_MEANT = {
    "gpu gpus": "tp dp hardware load_hardware",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "data_parallel_size": "dp",
    "enable_expert_parallel": "ep",
    "quantization": "weight_dtype",
    "batch batch_size max_batch users": "batch concurrency max_concurrency",
    "seq_len length context tokens isl": "context tokens input_tokens",
    "osl": "output_tokens",
    "tokens_per_second": "throughput",
    "hbm vram": "memory",
    "fit": "capacity",
    "q": "Quantity",
    "decode prefill compute_floor flops": "roofline peak_flops",
    "all_reduce all_gather all_to_all": "collective",
    "offload reload": "restore",
    "models show": "list load_model",
    "size weights": "list weight_bytes",
    "cpu dram": "host-pcie5 host-c2c",
    "ssd disk": "nvme-of",
}


def nearest(given: str, known: Iterable[str]) -> list[str]:
    """The known names that are other words for it, or else hold it, or else are spelt much like it."""

    def bare(name: str) -> str:
        return name[:80].lower().lstrip("-").replace("-", "_")

    word, names = bare(given), {bare(name): name for name in known}
    meant = [bare(ours) for theirs, words in _MEANT.items() if word in theirs.split() for ours in words.split()]
    holding = sorted((name for name in names if f"_{word}_" in f"_{name}_"), key=len)
    found = [name for name in meant if name in names] or holding or difflib.get_close_matches(word, names)
    return [names[name] for name in dict.fromkeys(found)][:3]


def showing_its_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python says which argument is wrong, and not what the right ones are."""

    @functools.wraps(function)
    def call(*specs: Any, **keywords: Any) -> Any:
        try:
            return function(*specs, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # from the body, and not from the call
                raise
            bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
            raise TypeError(f"{error}; call it as {function.__name__}{inspect.Signature(bare)}") from None

    return call
