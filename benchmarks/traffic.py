"""The speed and the errors of forecast and replay.

    python benchmarks/traffic.py speed
    python benchmarks/traffic.py replays         the closed form against replays
    python benchmarks/traffic.py sessions        the closed form against a simulation of sessions
    python benchmarks/traffic.py measured DATA   both against measured servers

DATA holds `open_loop.csv`, `configs/` and `traces/`: other people's measurements, which are not in this repository.
"""

import csv
import json
import re
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from pathlib import Path

import numpy as np

import kvmath as km
from kvmath.serving.conversations import play_sessions
from kvmath.serving.question import question_of

LLAMA = km.Deployment("llama-3.1-8b", "h100")
LARGE = km.Deployment("llama-3.1-70b", "h100", tp=4)
QWEN = km.Deployment("qwen3-32b", "h100", tp=2)
GLM = km.Deployment("glm-5.3", "h200", dp=8, ep=True, kv_dtype="fp8", draft_tokens=3, kv_cache_memory="15 GiB")
GLM_PAIR = km.Disaggregated(GLM.replace(dp=1, pcp=8, dcp=8), GLM)
SMALL_CACHE = km.Deployment("qwen3-8b", "h100", kv_cache_memory="50 GiB")
CHAT = km.Sessions(count=24, context="32K", new_tokens=500, output_tokens=200, pause="30 s")
AGENTS = km.Sessions(count=64, context="100K", new_tokens=3300, output_tokens=900, pause="8 s")
LONG_REPLAY = """
import sys, time, kvmath as km
lengths = dict(input_tokens=km.Lognormal(median=1500, p90=4000), output_tokens=km.Lognormal(median=250, p90=600))
qwen, load = km.Deployment("qwen3-32b", "h100", tp=2), km.Traffic(rate="4 /s", **lengths)
km.replay(qwen, load, requests=10)
start = time.process_time()
km.replay(qwen, load, requests=int(sys.argv[1]))
print(time.process_time() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def traffic(prompts=(1500, 4000), answers=(250, 600)):
    """A pair is a median and a p90."""
    lengths = [km.Lognormal(median=n[0], p90=n[1]) if isinstance(n, tuple) else n for n in (prompts, answers)]
    return km.Traffic(rate="3 /s", input_tokens=lengths[0], output_tokens=lengths[1])


def least_seconds(call, rounds):
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=rounds))


def speed():
    def first_forecast(servers, load, **options):
        """Of a copy, for which nothing is remembered."""
        copy = (
            servers.replace() if servers is not GLM_PAIR else km.Disaggregated(servers.prefill.replace(), GLM.replace())
        )
        return km.forecast(copy, load, **options)

    forecasts = {
        "traffic, Qwen3-32B on TP2": lambda: first_forecast(QWEN, traffic()),
        "traffic, GLM-5.3 on DP8 + EP": lambda: first_forecast(GLM, traffic()),
        "sessions, Qwen3-8B with a tier": lambda: first_forecast(SMALL_CACHE, CHAT, tier="host-pcie5"),
        "sessions, a GLM-5.3 pair with a tier": lambda: first_forecast(GLM_PAIR, AGENTS, tier="host-pcie5"),
    }
    for name, call in forecasts.items():
        means, p95 = least_seconds(call, 40), least_seconds(lambda call=call: call().ttft_at(95), 5)
        print(f"forecast, {name:38}{1e3 * means:6.1f} ms; with percentiles {1e3 * p95:4.0f} ms")
    for count in 10_000, 100_000, 1_000_000:
        done = subprocess.run([sys.executable, "-c", LONG_REPLAY, str(count)], capture_output=True, check=True)
        seconds, kilobytes = map(float, done.stdout.split())
        print(f"replay of {count:9,}, Qwen3-32B on TP2 {count / seconds:29,.0f} requests/s, {kilobytes / 1e3:.0f} MB")
    seconds = least_seconds(lambda: km.replay(GLM, traffic(), requests=10_000), 3)
    print(f"replay of    10,000, GLM-5.3 on DP8 + EP {10_000 / seconds:26,.0f} requests/s")


def report(ratios):
    for name, values in ratios.items():
        errors = np.abs(np.array(values) - 1)
        print(
            f"{name:46}{len(errors):4} runs: median error {np.median(errors):4.0%}, p90 {np.quantile(errors, 0.9):4.0%}"
        )


def latencies(result):
    return {"TPOT": result.tpot.magnitude, "TTFT": result.ttft.magnitude}


def replays():
    cases = [
        (QWEN, traffic(), {}),
        (QWEN.replace(dp=4), traffic(answers=300), {}),
        (QWEN.replace(tp=1), traffic((1500, 3500)), {}),  # 14 requests fill its pool
        (LLAMA, traffic(128, 128), {"max_num_seqs": 256}),
        (LLAMA.replace(hardware="a100"), traffic((1500, 5000), (13, 55)), {}),
        (LLAMA, traffic((20_000, 40_000), (300, 900)), {}),
        (LLAMA, traffic(500, (2000, 6000)), {"max_num_seqs": 64}),
        (LARGE.replace(tp=2, pp=2), traffic(), {}),
        (km.Disaggregated(LARGE.replace(dp=2), LARGE), traffic(), {}),
        (km.Disaggregated(LARGE.replace(dp=2), LARGE), traffic((500, 1500), (1000, 3000)), {}),
        (km.Deployment("qwen3-30b-a3b", "h200", draft_tokens=2), traffic(1000), {}),
        (GLM, traffic(), {}),
        (km.Disaggregated(GLM, GLM), traffic((3000, 12_000), 300), {}),
    ]
    ratios = defaultdict(list)
    for band, shares in {"to 0.7": (0.2, 0.5, 0.7), "0.84": (0.84,), "0.95": (0.95,)}.items():
        for servers, load, options in cases:
            for share in shares:
                load = load.replace(rate=share * km.forecast(servers, load, **options).max_rate)
                played = latencies(km.replay(servers, load, requests=30_000, router="round-robin", **options))
                for name, value in latencies(km.forecast(servers, load, **options)).items():
                    ratios[f"utilization {band}, {name}"].append(value / played[name])
    report(ratios)


def sessions():
    tier = {"tier": "host-pcie5"}
    cases = [(SMALL_CACHE, CHAT.replace(count=n), {}) for n in (8, 12, 16, 24, 40, 80)]
    cases += [(SMALL_CACHE, CHAT.replace(count=n), tier) for n in (24, 60, 120)]
    cases += [(SMALL_CACHE, CHAT.replace(count=n, pause="2 s"), {}) for n in (4, 10, 12, 14)]
    cases += [(SMALL_CACHE, CHAT.replace(count=n, context=2000, pause="5 s"), {}) for n in (30, 120, 200)]
    cases += [
        (pair, AGENTS.replace(count=n), tier) for n in (32, 64) for pair in (GLM_PAIR, km.Disaggregated(GLM, GLM))
    ]
    ratios, missed = defaultdict(list), []
    for servers, load, options in cases:
        served = km.forecast(servers, load, **options)
        question = question_of(servers, load, **options)
        end = (3000 + 8 * load.count) * load.output_tokens / served.throughput.magnitude
        played = play_sessions(question.cluster, load, question.longest, (end / 3, end), "sticky", seed=0)
        ratios["user speed"].append(served.user_speed.magnitude / played.user_speed)
        ratios["TTFT"].append(served.ttft.magnitude / played.ttft)
        missed.append(abs(served.hit_rate - played.hit_rate))
    report(ratios)
    print(f"hit rate: off by a median {np.median(missed):.3f}, and at most {max(missed):.3f}")


def measured(folder):
    def lengths(row, side):
        if row["length_dist"] == "uniform":
            return range(round(float(row[f"{side}_min"])), round(float(row[f"{side}_max"])) + 1)
        return round(float(row[f"measured_{side}_tokens"] or row[f"{side}_tokens"]))

    data, ratios, flagged = Path(folder), defaultdict(list), []
    for row in csv.DictReader((data / "open_loop.csv").read_text().splitlines()):
        if row["arrival"] == "saturate" or "failed" in row["flag"]:
            continue
        layout = {name: row[name] for name in ("tp", "dp", "weight_dtype", "kv_dtype")} | {"ep": row["ep"] == "1"}
        servers = km.Deployment(data / "configs" / row["config"], row["hardware"], **layout)
        release = re.search(r"0\.\d+", row["engine"])
        options = {name: row[name] or None for name in ("max_num_seqs", "max_num_batched_tokens")}
        options["engine"] = f"vllm {release[0] if release else '0.11'}"
        if row["length_dist"] == "trace":
            requests = map(json.loads, (data / row["trace"]).read_text().splitlines())
            at, *sizes = np.array(sorted((r["arrival_time"], r["input_toks"], r["output_toks"]) for r in requests)).T
            result = km.replay(servers, km.Trace(row["trace"], at - at[0], *np.int64(sizes)), **options)
        else:
            prompts = lengths(row, "input")
            # A few prompts, repeated with caching on, leave half a block to compute.
            hit = 1 - 8 / np.mean(prompts) if row["prefix_caching"] == "1" and row["distinct_prompts"] else 0
            load = km.Traffic(
                rate=f"{row['request_rate']} /s",
                input_tokens=prompts,
                output_tokens=lengths(row, "output"),
                prefix_hit=hit,
                arrivals="even" if row["arrival"] == "constant" else "poisson",
            )
            result = km.forecast(servers, load, **options)
            if row["queued"] == "1":
                flagged.append(result.status != "steady")
                continue
        for column, got in {"tpot_ms": result.tpot, "ttft_ms": result.ttft, "ttft_p99_ms": result.ttft_at(99)}.items():
            if row[column]:
                ratio = 10 if got is None else 1e3 * got.magnitude / float(row[column])
                ratios[f"{type(result).__name__}, {column}"].append(ratio)
    report(ratios)
    print(f"{sum(flagged)} of {len(flagged)} servers that queued are called marginal or overloaded")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, replays, sessions, measured)}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
