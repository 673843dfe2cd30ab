"""Sessions of agents: the cost of playing them, and their errors against published runs of AgentX.

    python benchmarks/agents.py speed
    python benchmarks/agents.py measured DATA

DATA holds `agentx.csv` and `configs/`: other people's measurements, which are not in this repository.
"""

import csv
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kvmath as km

UNQUEUED = 2  # seconds of TTFT, beyond which a run shows its queue and not its handling
AN_HOUR = """
import sys, time, timeit, kvmath as km
sessions = int(sys.argv[1])
glm = km.Deployment("glm-5.3", "b200", tp=8, kv_dtype="fp8", dp=sessions // 32, replicas=sessions // 32)
agents = km.load_sessions("agentx-142k", count=sessions)
forecast = min(timeit.repeat(lambda: km.forecast(glm.replace(), agents), timer=time.process_time, number=1, repeat=20))
start = time.process_time()
turns = km.replay(glm, agents).requests
print(forecast, time.process_time() - start, turns, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def speed():
    for sessions in 64, 640:
        done = subprocess.run([sys.executable, "-c", AN_HOUR, str(sessions)], capture_output=True, check=True)
        forecast, replay, turns, kilobytes = map(float, done.stdout.split())
        print(f"{sessions} sessions: a forecast takes {1e3 * forecast:.1f} ms", end=", ")
        print(f"and an hour's {turns:,.0f} turns take {replay:.2f} s, in {kilobytes / 1e3:.0f} MB")


class Run(NamedTuple):
    row: dict
    servers: km.Deployment | km.Disaggregated
    agents: km.Sessions
    options: dict

    @property
    def source(self):
        """llm-d's curves are one team's, on one stack. The rest differ in their model, GPU or engine."""
        return "llm-d" if self.row["curve"].startswith("llm-d") else " ".join(self.row["curve"].split()[:2])

    def forecast(self, **options):
        return km.forecast(self.servers, self.agents, **self.options, **options)

    def replay(self, handling=None, **options):
        agents = self.agents if handling is None else self.agents.replace(handling=f"{handling} s")
        router = "prefix-aware" if self.row["routing"] == "scored" else "sticky"
        duration = f"{self.row['duration_s']} s"
        return km.replay(self.servers, agents, duration=duration, router=router, **self.options, **options)

    def throughput(self, got):
        """Ours over the measured one."""
        if total := self.row["total_tokens_per_s_per_gpu"]:
            return got.total_throughput.magnitude / self.servers.gpus / float(total)
        return got.throughput.magnitude / float(self.row["output_tokens_per_s"])

    def ttfts(self, got):
        """Ours and the measured one: medians, if that is what was published."""
        ours = got.ttft_at(50) if self.row["ttft_p50_ms"] else got.ttft
        return ours.magnitude, float(self.row["ttft_p50_ms"] or self.row["ttft_ms"] or "nan") / 1000


def side(data, row, layout, workers, pool):
    degrees = {key: int(n) for key, n in (part.split("=") for part in layout.split(","))}
    server = km.Deployment(
        data / "configs" / row["config"] if "--" in row["config"] else row["config"],
        row["hardware"],
        **degrees | {"ep": "ep" in degrees, "dp": degrees.get("dp", 1) * int(workers), "replicas": int(workers)},
        weight_dtype=row["weight_dtype"] or "auto",
        kv_dtype=row["kv_dtype"],
        draft_tokens=int(row["draft_tokens"] or 0),
        gpu_memory_utilization=float(row["gpu_memory_utilization"] or 0.92),
    )
    logged = pool and km.kv_shard(server, context=100_000).total * (int(pool) / 100_000)  # from tokens on a rank
    return server.replace(kv_cache_memory=logged or None)


def runs_in(data):
    for row in (row for row in csv.DictReader((data / "agentx.csv").read_text().splitlines()) if not row["flag"]):
        servers = side(data, row, row["layout"], row["workers"], row["pool_tokens"])
        if row["prefill"]:
            prefill = side(data, row, row["prefill"], row["prefill_workers"], row["prefill_pool_tokens"])
            servers = km.Disaggregated(prefill, servers)
        agents = km.load_sessions(f"agentx-{row['corpus']}", count=row["sessions"], pause_cap=f"{row['pause_cap_s']} s")
        options = {"engine": row["engine"], "max_num_batched_tokens": row["token_budget"] or None}
        options["acceptance_length"] = float(row["acceptance_length"]) if row["acceptance_length"] else None
        if row["offload_gib"]:
            options["tier"] = km.load_tier("host-pcie5").replace(capacity=f"{row['offload_gib']} GiB")
        yield Run(row, servers, agents, options)


def report(name, ratios):
    ratios = np.array(ratios)[np.isfinite(ratios)]
    median, p90 = np.quantile(abs(ratios - 1), [0.5, 0.9])
    print(f"| {name} | {len(ratios)} | {median:.0%} / {p90:.0%} | {np.median(ratios) - 1:+.0%} |")


def nvidia(runs):
    """`handling` is what a token of the mean prompt must add to a replay's TTFT: the median of the sources' medians."""
    bare, lacking = [run.replay(handling=0) for run in runs], defaultdict(list)
    for run, got in zip(runs, bare, strict=True):
        ours, theirs = run.ttfts(got)
        if theirs < UNQUEUED:
            lacking[run.source].append((theirs - ours) / (run.agents.context + run.agents.new_tokens))
    each = {source: np.median(own) for source, own in lacking.items()}
    blind = [run.replay(np.median([n for source, n in each.items() if source != run.source])) for run in runs]
    report("forecast, throughput", [run.throughput(run.forecast()) for run in runs])
    for name, played in ("as shipped", [run.replay() for run in runs]), ("blind", blind), ("no handling", bare):
        report(f"replay, throughput, {name}", [run.throughput(got) for run, got in zip(runs, played, strict=True)])
        report(f"replay, TTFT, {name}", [np.divide(*run.ttfts(got)) for run, got in zip(runs, played, strict=True)])
    return each


def anchor(run):
    """A calibration on the run's TPOT alone, with as many clients as were decoding on average."""
    agents, tpot = run.agents, float(run.row["tpot_ms"] or run.row["itl_p50_ms"]) / 1000
    prompt = agents.context + agents.new_tokens
    measured = {
        "deployment": run.servers,
        "input_tokens": prompt,
        "prefix_hit": agents.context / prompt,
        "output_tokens": round(np.mean(agents.output_tokens)),
        "concurrency": max(round(float(run.row["output_tokens_per_s"]) * tpot), 1),
        "tpot": f"{tpot} s",
    }
    return km.calibrate([measured | {name: run.options[name] for name in ("engine", "acceptance_length")}])


def amd(runs):
    """A curve is anchored on its second lightest run, which is then left out."""
    curves, blind, anchored = defaultdict(list), [], []
    for run in runs:
        if run.row["tpot_ms"] or run.row["itl_p50_ms"]:
            curves[run.row["curve"]].append(run)
    for curve in curves.values():
        mine = anchor(curve.pop(1))
        blind += [run.throughput(run.replay()) for run in curve]
        anchored += [run.throughput(run.replay(calibration=mine)) for run in curve]
    report("AMD, replay, throughput", [run.throughput(run.replay()) for run in runs])
    report("AMD, curves that give a TPOT", blind)
    report("AMD, the same, anchored", anchored)


def measured(folder):
    runs = list(runs_in(Path(folder)))
    print("| Figure | Runs | Error | Bias |\n|---|---|---|---|")
    each = nvidia([run for run in runs if not run.row["hardware"].startswith("mi")])
    amd([run for run in runs if run.row["hardware"].startswith("mi")])
    print(f"\nhandling: {1e6 * np.median(list(each.values())):.1f} us, from", end=" ")
    print(", ".join(f"{source} {1e6 * seconds:.1f}" for source, seconds in each.items()))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, measured)}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
