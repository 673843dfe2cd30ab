"""Results that between them use every formula of overhead and repacking."""

import kvmath as km


def results():
    for model, hardware, layout in [
        ("gpt-oss-120b", "h100", {"tp": 2}),
        ("glm-5.3", "h200", {"tp": 8, "kv_dtype": "fp8"}),
        ("deepseek-v3", "rtx-pro-6000", {"tp": 8}),
        ("deepseek-v4-flash", "b200", {"dp": 4, "ep": True}),
    ]:
        yield km.capacity(km.Deployment(model, hardware, **layout), context="8K")
    wide = km.Deployment("deepseek-v3", "h200", dp=16, ep=True)
    for backend in None, "deepep_high_throughput", "deepep_low_latency":
        yield km.vllm_startup(wide, max_model_len="8K", all2all_backend=backend)
