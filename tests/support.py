"""What several test files share."""

import json
from pathlib import Path

import kvmath as km

ROOT = Path(__file__).resolve().parents[1]
GIB = 2**30
MODELS = sorted(path.stem for path in (ROOT / "models").glob("*.yaml"))
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 512,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}


def ideal(**changes):
    """Every op at its floor and nothing else, so that one constant can be looked at alone."""
    ones = "bandwidth_efficiency compute_efficiency link_efficiency prefill_interference low high ttft_low ttft_high"
    times = "layer_time collective_latency first_token_time exchange_latency request_time launch_time"
    fields = dict.fromkeys(ones.split(), 1) | dict.fromkeys(times.split(), "0 s")
    fields |= dict.fromkeys(("expert_padding", "expert_passes", "overlap", "waiting_steps"), 0)
    return km.Calibration(**fields | dict.fromkeys(("reuse", "attention_reuse"), "1e30 FLOP/B") | changes)


def measurements(gpu):
    return json.loads((ROOT / "benchmarks" / "gpu" / f"{gpu}.json").read_text())
