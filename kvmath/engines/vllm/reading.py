"""vLLM's flags and start-up log, read from the wheels of 0.10, 0.19, 0.35 and 0.36, and from public logs."""

import re
from collections.abc import Iterator
from typing import Any

from ...specs.deployment import USUAL_UTILIZATION, Deployment
from ...specs.placement import HiSparse
from ..dialect import Dialect, Mistake, Settings, count, storage
from ..lines import mapping
from ..logs import GIB, Log, Stop, fields, is_set, numbers, stop_of
from .experts import ALL_TO_ALL

DEGREE_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dcp": "decode_context_parallel_size",
}
_STOPS: dict[str, Stop] = {
    "KV cache is needed": "pool",
    "can be stored in KV cache": "pool",
    "No available memory for the cache": "pool",
    "on startup is less than": "busy",
    "exceeds available Mamba cache": "states",
    "ValueError: User-specified max_model_len": "context",
    "Value error, User-specified max_model_len": "context",
}
_WORTH_KEEPING = ("hf_overrides", "limit_mm_per_prompt", "num_gpu_blocks_override", "speculative_model")


def _options(settings: Settings) -> dict[str, Any]:
    options = storage(settings) | {degree: count(settings, name) for degree, name in DEGREE_FLAGS.items()}
    options["ep"] = bool(settings.get("enable_expert_parallel"))
    if settings.get("kv_cache_memory_bytes"):
        options["kv_cache_memory"] = f"{count(settings, 'kv_cache_memory_bytes')} B"
    if settings.get("enable_lora"):
        adapters, rank = count(settings, "max_loras"), count(settings, "max_lora_rank", 16)
        options["lora"] = {
            "adapters": adapters,
            "rank": rank,
            "fully_sharded": bool(settings.get("fully_sharded_loras")),
        }

    drafts = {"model": settings.get("spec_model"), "method": settings.get("spec_method")}
    drafts |= {"num_speculative_tokens": settings.get("spec_tokens")} | mapping(settings, "speculative_config")
    drafter, method = drafts["model"], str(drafts["method"])
    if any(drafts.values()):
        options["draft_tokens"] = count(drafts, "num_speculative_tokens")
    if method.endswith("mtp") or drafter == settings.get("model"):
        drafter = None
    elif re.search("ngram|suffix", f"{method} {drafter}"):
        drafter = "ngram"

    if pool := re.search(r"host_pool_gib\W+(\d{1,9})", str(settings.get("kv_transfer_config"))):
        tier = {"base": "host-pcie5", "capacity": f"{int(pool[1]) * options['dp'] * options['pcp']} GiB"}
        rows = re.search(r"device_buffer_size\W+(\d+)", str(settings.get("attention_config")))
        options["kv_placement"] = HiSparse(tier, hot_rows=rows[1] if rows else None)
    return options | {"draft_model": drafter}


def _mistakes(settings: Settings, deployment: Deployment) -> Iterator[Mistake]:
    if settings.get("dtype") == "bfloat16" and deployment.hardware.architecture == "turing":
        yield Mistake("This GPU has no bfloat16", "float16", {"dtype": "float16"})
    if settings.get("enable_chunked_prefill") is False:
        tokens = deployment.max_num_batched_tokens
        if tokens and tokens < (deployment.max_model_len or 0):
            cause = "Without chunked prefill, a step's tokens must be at least the context"
            yield Mistake(cause, "chunked prefill", {"enable_chunked_prefill": None})


def _moved_defaults(settings: Settings, usual: tuple[int, int]) -> dict[str, Any]:
    moved: dict[str, Any] = {}
    if settings.get("performance_mode") == "throughput":
        moved = {"max_num_batched_tokens": 2 * usual[0], "max_num_seqs": 2 * usual[1]}
    fixed_pool = settings.get("enable_elastic_ep") or "LMCacheMPConnector" in str(settings.get("kv_transfer_config"))
    if fixed_pool or settings.get("enable_extensible_kv_cache") is False:
        moved["gpu_memory_utilization"] = USUAL_UTILIZATION
    return moved


def _passed_over(settings: Settings) -> Iterator[str]:
    if "host_pool_gib" not in str(settings.get("kv_transfer_config")):
        yield from (name for name in ("kv_transfer_config", "attention_config") if settings.get(name))
    if settings.get("performance_mode") not in (None, "balanced", "throughput"):
        yield "performance_mode"
    if settings.get("all2all_backend") not in (None, "auto", *ALL_TO_ALL):
        yield "all2all_backend"
    if settings.get("enable_chunked_prefill") is False:
        yield "no_enable_chunked_prefill"
    drafts = mapping(settings, "speculative_config")
    yield from (
        f"speculative_config.{key}" for key in drafts if key not in ("method", "model", "num_speculative_tokens")
    )


def _read_log(text: str) -> Log:
    config = fields(text, r"LLM engine \(v[^)]+\) with config: ")
    resolved = {name: config[name] for name in DIALECT.names if config.get(name, ...) is not ...}
    resolved.pop("revision", None)  # the commit that the name came to
    if drafts := fields(text, r"speculative_config=SpeculativeConfig\("):
        resolved["speculative_config"] = {
            "method": drafts.get("method"),
            "model": drafts.get("model"),
            "num_speculative_tokens": drafts.get("num_spec_tokens"),
        }
    lengths = numbers(text, "max_seq_len=#", r"max seq len \(#\)", "Maximum concurrency for #", "Using max model len #")
    lengths = numbers(text, r"Auto-fit max_model_len: reduced from \d+ to #") + lengths
    batches = numbers(text, "enabled with max_num_batched_tokens=#", r"'compile_ranges_endpoints': \[(?:\d+, )*#\]")
    for name, found in ("max_model_len", lengths), ("max_num_batched_tokens", batches):
        if found:
            resolved[name] = int(found[0])
    if shares := numbers(text, r"esired GPU memory utilization (?:is )?\(#"):
        resolved["gpu_memory_utilization"] = shares[0]

    arguments: dict[str, Any] = fields(text, r"args: \{(?=')")
    if not arguments:  # an old release prints every argument, and an excerpt may have none
        every = fields(text, r"args: Namespace\(") or resolved | {"dtype": None, "quantization": None}
        arguments = {name: every[name] for name in (*DIALECT.names, *_WORTH_KEEPING) if is_set(every.get(name))}
    if tag := arguments.pop("model_tag", None):
        arguments["model"] = tag

    # From 0.34 the pool is sized again after the warm-up, and "Available" is only a first estimate.
    pools = numbers(text, r"KV cache blocks \(# GiB\) fit within", r"Extended KV cache to \d+ blocks \(# GiB")
    pools = pools or numbers(text, "Available KV cache memory: # GiB", "reserved for KV Cache is #GiB")
    pools = pools or numbers(text, r"available KV cache memory \(# GiB")
    weights = numbers(text, "Model loading took # Gi?B", "Loading model weights took # GB")
    figures = {
        "weights": [GIB * max(weights)] if weights else [],
        "available_kv": [GIB * size for size in pools],
        "tokens_per_rank": numbers(text, "KV cache size: # tokens", r"stored in KV cache \(#\)"),
        "concurrency_per_rank": numbers(text, "tokens per request: #x"),
        "longest_request": numbers(text, "estimated maximum model length is #"),
    }
    limits = numbers(text, r"available Mamba cache blocks \(#\)")
    if busy := re.search(r"on device \S* ?\((\d+\.?\d*)/([1-9]\d*\.?\d*) GiB\) on startup is less", text):
        limits = [float(busy[1]) / float(busy[2])]
    version = re.search(r"LLM engine \(v(\d+\.\d+)", text) or re.search(
        r" version (?<=r version |\s\sversion )(0\.\d+)", text
    )
    return Log(
        version and version[1],
        arguments,
        resolved,
        {name: min(found) for name, found in figures.items() if found},
        stop_of(text, _STOPS),
        min(limits, default=None),
    )


DIALECT = Dialect(
    program="vllm serve",
    oldest="0.10",
    model_flag="model",
    settings={
        **{name: name for name in ("gpu_memory_utilization", "max_model_len", "max_num_seqs")},
        **{name: name for name in ("max_num_batched_tokens", "enforce_eager")},
        "prefix_caching": "enable_prefix_caching",
    },
    layout=" ".join(DEGREE_FLAGS.values())
    + """ enable_expert_parallel dcp_comm_backend nnodes node_rank master_addr data_parallel_size_local
    data_parallel_address data_parallel_start_rank""",
    modelled="""dtype quantization kv_cache_dtype kv_cache_memory_bytes cpu_offload_gb enable_lora max_loras
    max_lora_rank fully_sharded_loras speculative_config spec_model spec_method spec_tokens language_model_only
    config revision performance_mode enable_chunked_prefill kv_transfer_config attention_config all2all_backend""",
    harmless="""host port *_port uds root_path middleware api_key hf_token ssl_* enable_ssl_refresh allow_*
    allowed_* headless served_model_name trust_* seed download_dir ignore_patterns safetensors_* use_tqdm_on_load
    pt_load_map_location code_revision tokenizer tokenizer_mode tokenizer_revision config_format *generation_config
    *chat_template* response_role *tool_* reasoning_* cohere_* return_tokens_as_token_ids logprobs_mode max_logprobs
    fingerprint_* *_log *_log_* log_* logging_config *_logging otlp_traces_endpoint *_metrics show_hidden_metrics_*
    enable_prompt_tokens_details enable_force_include_usage enable_request_id_headers enable_server_load_tracking
    enable_tokenizer_info_endpoint *_docs sse_keep_alive_interval *_timeout *_timeout_seconds kv_events_config
    max_parallel_loading_workers lora_modules max_cpu_loras data_parallel_rank data_parallel_*_lb data_parallel_backend
    distributed_executor_backend swap_space""",
    aliases=DEGREE_FLAGS
    | {
        "ep": "enable_expert_parallel",
        "q": "quantization",
        "sc": "speculative_config",
        "cc": "compilation_config",
        "ac": "attention_config",
        "o": "optimization_level",
        "dpl": "data_parallel_size_local",
        "dpa": "data_parallel_address",
        "dpr": "data_parallel_start_rank",
        "dpp": "data_parallel_rpc_port",
        "n": "nnodes",
        "r": "node_rank",
        "device_memory_utilization": "gpu_memory_utilization",
    },
    ready="Application startup complete",
    log_start=re.compile(r"args: (?:(?<=non-default args: )\{|Namespace\()"),
    read_log=_read_log,
    options=_options,
    mistakes=_mistakes,
    moved_defaults=_moved_defaults,
    passed_over=_passed_over,
)
