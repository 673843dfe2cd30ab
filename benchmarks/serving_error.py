"""Fit the shipped calibration to measured servers, and report its errors with one whole source left out at a time.

    python benchmarks/serving_error.py DATA [--save FILE] [--plot FILE] [--quick] [--terms]

DATA holds `serving.csv`, `more-serving.csv`, `ttft.csv`, `disaggregated.csv`, `collectives.csv` and `configs/`.
They are other people's measurements, so they are not in this repository.
"""

import argparse
import csv
import functools
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kvmath as km
from kvmath._core.records import call_of
from kvmath.measurements.calibrate import checked_runs, measurements_of, with_constants
from kvmath.planning.search import LEAST_CREDIT
from kvmath.serving.caveats import features
from kvmath.serving.server import views_of
from kvmath.specs.spec import plain_fields

SOURCES = (
    "runs: SemiAnalysis InferenceX and NVIDIA, as published in aiconfigurator 0.12; NIM docs; SGLang cookbook; dstack; "
    "llm-d; llm-inferno; Mooncake; LMSYS; DeepSeek; Meta; Millstone; CloudRift; "
    "Spark Arena; Scicom; Google Cloud; two hobbyists",
    "collective_latency: vLLM's all-reduce of up to 16 KiB in a CUDA graph, as measured in aiconfigurator 0.12",
    "reuse, attention_reuse, link_efficiency: round figures from kernel timings in aiconfigurator 0.12, not fitted",
    "tokenising: a round figure from two published timings of long prompts, not fitted",
)
# InferenceX's pairs are nearly all that is known of decode across nodes, so they count for more than its other runs.
# llm-d's 1:3, 2:2 and 3:1 splits of four workers give one throughput, so the stated splits cannot be what ran.
WEIGHTS = {"disaggregated (InferenceX)": 5, "disaggregated (llm-d)": 0}
# What several sources measured, or hundreds of runs. Anything else gets the wider range of TPOT, and a note.
WELL_MEASURED = ("ada GPUs", "blackwell GPUs", "disaggregation", "hopper GPUs", "multi-node")
WIDENING = 1.4  # a round figure, with which the other runs' range holds as many as the well measured ones'
TAIL = 0.045  # of the errors, beyond each end of a range: under 5%, since a new source strays further than these
# The terms for particular stacks, and the value of each that turns it off.
TERMS = dict.fromkeys(["dequantize_compute", "cdna3_slowdown", "pcie_slowdown", "pcie_latency", "pipeline_stall"], 1)
TERMS["expert_imbalance"] = 0
WIDE_EP_TOKENS = 16_384  # on each GPU in a step of prefill, as LMSYS ran it
DEEPSEEK_USER_SPEED = 21  # token/s, the middle of the published 20 to 22, where no batch is given


class Case(NamedTuple):
    source: str  # who measured it
    run: dict  # as `estimate` takes it
    times: dict  # as `calibrate` takes them, and its weight
    checks: dict  # for each line of the report, a field of the estimate and its measured value in base units


class Tables:
    def __init__(self, data):
        self.data = data
        self.model = functools.cache(lambda name: km.load_model(data / "configs" / name if "--" in name else name))
        self.layout = functools.cache(lambda name, gpu, **layout: km.Deployment(self.model(name), gpu, **layout))

    def rows(self, name):
        return csv.DictReader((self.data / name).read_text().splitlines())

    def deployment(self, row, side="", workers=1):
        tp, dp, pp, pcp = (int(row.get(key) or 1) for key in (f"{side}tp", f"{side}dp", "pp", "pcp"))
        dtypes = {key: row[key] for key in ("weight_dtype", "kv_dtype")}
        layout = {
            "tp": tp,
            "dp": dp * workers,
            "pp": pp,
            "pcp": pcp,
            "replicas": workers,
            "ep": row[f"{side}ep"] == "1",
        }
        return self.layout(row["config"], row["hardware"], **layout, **dtypes)

    def kind(self, row):
        model = self.model(row["config"])
        return "dense" if model.active_parameters == model.parameters else "MoE"


def case(row, deployment, checks, weight=1, tpot=None, ttft=None, **load):
    run = {key: int(row[key] or 1) for key in ("input_tokens", "output_tokens", "concurrency")} | load
    times = {key: time * km.Quantity("1 s") for key, time in {"tpot": tpot, "ttft": ttft}.items() if time}
    if row["hardware"] == "mi300x" and "405B" in row["config"]:  # stacks of 2024, 4 to 10 times apart from each other
        weight = 0
    checks = {line: check for line, check in checks.items() if check[1]}
    return Case(
        "InferenceX" if "InferenceX" in row["campaign"] else row["campaign"],
        run | {"deployment": deployment},
        times | {"weight": weight},
        checks,
    )


def seconds(row, column):
    return float(row[column]) / 1000 if row[column] else None


def single_node(tables):
    for row in tables.rows("serving.csv"):
        tpot, ttft, kind = seconds(row, "tpot_ms"), seconds(row, "ttft_ms"), tables.kind(row)
        line = f"Unloaded TTFT, {kind}" if row["concurrency"] == "1" else "TTFT under load"
        checks = {f"TPOT, {kind}": ("tpot", tpot), line: ("ttft_loaded", ttft)}
        yield case(row, tables.deployment(row), checks, tpot=tpot, ttft=ttft)


def other_stacks(tables):
    """AMD, PCIe, desktops, 4-bit weights, hybrids and speculation."""
    for row in (row for row in tables.rows("more-serving.csv") if not row["flag"]):
        layout = {key: int(row[key] or 1) for key in ("tp", "dp", "pp", "replicas")}
        layout |= {key: row[key] or "auto" for key in ("weight_dtype", "kv_dtype", "compute_dtype")}
        layout |= {"ep": row["ep"] == "1", "draft_tokens": int(row["draft_tokens"] or 0)}
        if row["gpu_memory_utilization"]:
            layout["gpu_memory_utilization"] = float(row["gpu_memory_utilization"])
        if row["max_num_seqs"]:
            layout["max_num_seqs"] = int(row["max_num_seqs"])
        load = {"acceptance_length": float(row["acceptance_length"])} if row["acceptance_length"] else {}
        load["requests"] = int(row["requests"]) if row["requests"] else None
        load["engine"] = "sglang" if row["engine"].lower().startswith("sglang") else None
        tpot, ttft = seconds(row, "tpot_ms"), seconds(row, "ttft_ms")
        checks = {"TPOT, other stacks": ("tpot", tpot), "TTFT, other stacks": ("ttft_loaded", ttft)}
        yield case(row, tables.layout(row["config"], row["hardware"], **layout), checks, 1, tpot, ttft, **load)


def unloaded(tables):
    for row in tables.rows("ttft.csv"):
        if row["ttft_ms"] and not row["flag"] and row["kind"] == "server":
            # The cookbook's means include a first request that compiles kernels.
            ttft = seconds(row, "ttft_p50_ms" if row["campaign"] == "sgl-cookbook" else "ttft_ms")
            line = f"Unloaded TTFT, {tables.kind(row) if row['pp'] == '1' else 'PP'}"
            yield case(row, tables.deployment(row), {line: ("ttft", ttft)}, tpot=seconds(row, "tpot_ms"), ttft=ttft)


def multi_node(tables):
    for row in tables.rows("disaggregated.csv"):
        tpot, ttft = seconds(row, "tpot_ms"), seconds(row, "ttft_ms")
        if row["mode"].endswith("only"):
            yield wide_ep(tables, row)
        elif row["speculation"] == "0" and tpot:  # speculative runs do not state their acceptance length
            servers = tables.deployment(row, "", int(row["decode_workers"]))
            rate = int(row["concurrency"]) / (ttft / int(row["output_tokens"]) + tpot)
            if row["mode"] == "disaggregated":
                servers = km.Disaggregated(tables.deployment(row, "prefill_", int(row["prefill_workers"])), servers)
            figures = {"TPOT": ("tpot", tpot), "Throughput": ("throughput", rate), "TTFT": ("ttft_loaded", ttft)}
            group = f"{row['mode']} ({row['campaign']})"
            checks = {f"{name}, {group}": check for name, check in figures.items()}
            yield case(row, servers, checks, WEIGHTS.get(group, 0.5), tpot, ttft)


def wide_ep(tables, row):
    """Prefill alone is a closed loop with one token of output. Decode alone is a pair whose prefill costs nothing."""
    tokens = int(row["input_tokens"])
    if row["mode"] == "prefill only":
        servers, rate = tables.deployment(row, "prefill_"), float(row["input_tokens_per_s"]) / tokens
        requests = servers.dp * WIDE_EP_TOKENS // tokens
        return case(row, servers, {"Wide EP": ("throughput", rate)}, 40, ttft=requests / rate, concurrency=requests)
    decode, rate = tables.deployment(row), float(row["output_tokens_per_s"])
    requests = int(row["concurrency"] or rate / DEEPSEEK_USER_SPEED)
    servers = km.Disaggregated(decode.replace(dp=64 * decode.dp, replicas=64), decode)
    load = {"concurrency": requests, "input_tokens": tokens - 1000, "output_tokens": 2000}  # the same mean context
    return case(row, servers, {"Wide EP": ("throughput", rate)}, 8, tpot=requests / rate, **load)


def starting_point(tables):
    """Round numbers, and the measured latency of a small all-reduce."""
    rows = [row for row in tables.rows("collectives.csv") if "CUDA graph" in row["implementation"]]
    small = [float(row["time_us"]) for row in rows if int(row["message_bytes"]) <= 2**14]
    return km.Calibration(
        bandwidth_efficiency=0.8,
        compute_efficiency=1,
        link_efficiency=0.65,
        layer_time="50 us",
        collective_latency=f"{np.median(small):.1f} us",
        first_token_time="10 ms",
        prefill_interference=0.9,
        reuse="600 FLOP/B",
        attention_reuse="300 FLOP/B",
        expert_padding=64,
        expert_passes=8,
        exchange_latency="40 us",
        overlap=0.5,
        request_time="10 us",
        launch_time="1 ms",
        waiting_steps=4,
        tokenising="2 us",
        dequantize_compute=2,
        cdna3_slowdown=1.5,
        pcie_slowdown=3,
        pcie_latency=7,
        pipeline_stall=1.5,
        expert_imbalance=0.5,
        low=0.5,
        high=2,
        ttft_low=0.5,
        ttft_high=2,
    )


class Point(NamedTuple):
    case: Case
    field: str
    measured: float
    estimated: float
    covered: bool
    bases: tuple  # what the two ends of its range multiply

    @property
    def ratio(self):
        return self.measured / self.estimated


def compare(cases, calibration_for):
    lines = defaultdict(list)
    for one in cases:
        calibration = calibration_for(one.source)
        got = km.estimate(**one.run, calibration=calibration)
        prefill, view = views_of(one.run["deployment"])
        covered, timing = set(features(view, 0, prefill)) <= set(WELL_MEASURED), call_of(got).result.timing
        for line, (field, value) in one.checks.items():
            estimated = getattr(got, field).magnitude
            bases = (timing.ttft_with_room, timing.ttft_in_a_burst) if "ttft" in field else (estimated, estimated)
            lines[line].append(Point(one, field, value, estimated, covered or "ttft" in field, bases))
    return dict(sorted(lines.items()))


def errors(points):
    off = [abs(1 / point.ratio - 1) for point in points]
    return f"{np.median(off):.1%} / {np.quantile(off, 0.9):.0%}"


def bias(points):
    return f"{np.median([1 / point.ratio for point in points]) - 1:+.0%}"


def grouped(points, key):
    groups = defaultdict(list)
    for point in points:
        groups[key(point.case)].append(point)
    return groups


def of_field(lines, prefix):
    return [p for points in lines.values() for p in points if p.field.startswith(prefix) and p.case.times["weight"]]


def balanced(sources):
    """A weight for each run, with a mean of 1. A source counts as the square root of its number of runs."""
    sizes = Counter(sources)
    weights = np.array([sizes[source] ** -0.5 for source in sources])
    return weights / weights.mean()


def ends(points):
    """Measured over estimated, at the two ends of a range."""
    ratios = np.array([[p.measured / base for base in p.bases] for p in points]).T
    quantile = functools.partial(np.quantile, weights=balanced([p.case.source for p in points]), method="inverted_cdf")
    return [round(float(quantile(own, share)), 2) for own, share in zip(ratios, (TAIL, 1 - TAIL), strict=True)]


def held(points):
    """The share of runs inside a range that was taken from the other sources' errors."""
    inside = defaultdict(list)
    for source, own in grouped(points, lambda one: one.source).items():
        low, high = ends([point for point in points if point.case.source != source and point.covered])
        for p in own:
            power = 1 if p.covered else WIDENING
            inside[p.covered].append(p.bases[0] * low**power <= p.measured <= p.bases[1] * high**power)
    return ", ".join(
        f"{np.mean(own):.0%} of {len(own)} in the {'usual' if usual else 'wider'} range"
        for usual, own in inside.items()
    )


def anchored(points, calibration_for):
    """A server's other runs, after `calibrate` on its middle one."""
    for own in grouped(points, lambda one: (one.source, one.run["deployment"], one.run["engine"])).values():
        own.sort(key=lambda point: point.case.run["concurrency"] * point.case.run["input_tokens"])
        if len(own) >= 3:
            anchor = own.pop(len(own) // 2).case
            mine = km.calibrate([anchor.run | {"tpot": anchor.times["tpot"]}], start=calibration_for(anchor.source))
            yield from (p._replace(estimated=km.estimate(**p.case.run, calibration=mine).tpot.magnitude) for p in own)


def regret(lines, credit):
    """The throughput lost by taking the layout with the best estimate, where a source measured several for one load.

    A layout with PP is given only `credit` of its estimate, as in a plan.
    """
    first_tokens, choices = {id(p.case): p for p in lines["TTFT, other stacks"]}, defaultdict(dict)
    for tpot in lines["TPOT, other stacks"]:
        run, served = tpot.case.run, tpot.case.run["deployment"]
        if (ttft := first_tokens.get(id(tpot.case))) and not served.draft_tokens:
            lengths = (round(4 * np.log2(run[key])) for key in ("input_tokens", "output_tokens"))
            stack = tpot.case.source, served.model, served.hardware, served.weight_dtype, run["engine"]
            later = run["output_tokens"] - 1
            choices[*stack, served.gpus, run["concurrency"], *lengths][served.tp, served.dp, served.pp, served.ep] = (
                (ttft.estimated + later * tpot.estimated) / (credit if served.pp > 1 else 1),
                ttft.measured + later * tpot.measured,
            )
    several = [layouts.values() for layouts in choices.values() if len(layouts) > 1]
    lost = [1 - min(time for _, time in own) / min(own)[1] for own in several]
    return f"{np.mean(lost):.1%} over {len(lost)} choices"


def ablations(data, start, sources):
    """Each term against a fit without it, on the runs that it moves. Both fits leave out the run's source."""

    def blind(constants, fixed=()):
        folds = {
            name: data.ratios(constants | data.fit(constants, trust=sources != name, fixed=fixed))
            for name in set(sources)
        }
        return np.array([[folds[name][key][n] for n, name in enumerate(sources)] for key in data.seconds])

    print("\n| Term | Runs | Sources | TPOT without | with | TTFT without | with |\n|---|---|---|---|---|---|---|")
    with_all = blind(start)
    for term, off in TERMS.items():
        on, plain = (np.array(list(data.ratios(start | changed).values())) for changed in ({}, {term: off}))
        moved = np.any(abs(np.log(on / plain)) > 0.01, axis=0)
        both = abs(1 / np.array([blind(start | {term: off}, [term]), with_all])[..., moved] - 1)
        cells = [f"{np.nanmedian(own):.0%}" for times in (both[:, :1], both[:, 1:]) for own in times]
        print(f"| `{term}` | {moved.sum()} | {len(set(sources[moved]))} | {' | '.join(cells)} |")


def dtype_of(one):
    """The kind of model, and the width of its weights."""
    served = views_of(one.run["deployment"])[1].deployment
    bits = 8 * km.weight_bytes(served.model, weight_dtype=served.weight_dtype).magnitude / served.model.parameters
    kind = "dense" if served.model.active_parameters == served.model.parameters else "MoE"
    return f"{kind}, {'4 to 6' if bits < 7 else 8 if bits < 12 else 16} bits"


def report(fitted, held_out, calibration_for):
    print("\nErrors are the median / the 90th percentile.\n")
    print("| Figure | Runs | Fitted on all | Source left out | Its bias |\n|---|---|---|---|---|")
    for line, points in held_out.items():
        print(f"| {line} | {len(points)} | {errors(fitted[line])} | {errors(points)} | {bias(points)} |")
    for name in "tpot", "ttft":
        points = of_field(held_out, name)
        print(f"\nAll {len(points)} of {name}, source left out: {errors(points)}, bias {bias(points)}", end=", ")
        print(held([p for p in points if not isinstance(p.case.run["deployment"], km.Disaggregated)]))
    print("The ranges are those of servers that do both phases.")
    print(
        f"\nLoss from our choice of layout: {regret(held_out, LEAST_CREDIT)}; by estimates alone, {regret(held_out, 1)}"
    )
    after = list(anchored(held_out["TPOT, other stacks"], calibration_for))
    print(f"\nTPOT of other stacks after one anchor: {errors(after)} on {len(after)} runs")
    for title, key in ("Source left out", lambda one: one.source), ("Weights", dtype_of):
        print(f"\n| {title} | Runs | TPOT | Bias |\n|---|---|---|---|")
        for name, own in sorted(grouped(of_field(held_out, "tpot"), key).items()):
            print(f"| {name} | {len(own)} | {errors(own)} | {bias(own)} |")


def draw(lines, path):
    from matplotlib.figure import Figure

    panels = {
        "TPOT": ["TPOT, dense", "TPOT, MoE", "TPOT, other stacks", "TPOT, disaggregated (InferenceX)"],
        "TTFT": [
            "TTFT under load",
            "TTFT, other stacks",
            "Unloaded TTFT, dense",
            "Unloaded TTFT, MoE",
            "Unloaded TTFT, PP",
        ],
    }
    figure = Figure(figsize=(10, 5), layout="constrained")
    for ax, (title, names) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in names:
            x, y = 1000 * np.array([(point.measured, point.estimated) for point in lines[name]]).T
            ax.scatter(x, y, s=8 if len(x) > 100 else 20, alpha=0.6, linewidths=0, label=f"{name} ({len(x):,})")
        ax.set(xscale="log", yscale="log", xlabel="measured (ms)", ylabel="estimated (ms)", title=title)
        ends = np.array([min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])])
        ax.fill_between(ends, ends * 0.75, ends * 1.25, color="0.88", zorder=0, label="within 25%")
        ax.set(xlim=ends, ylim=ends)
        ax.legend(frameon=False, loc="upper left")
    figure.suptitle("Each run, estimated by a calibration that left its source out")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--save", type=Path, help="write the calibration")
    parser.add_argument("--plot", type=Path, help="draw estimated against measured")
    parser.add_argument("--quick", action="store_true", help="only fit on all the runs")
    parser.add_argument("--terms", action="store_true", help="also fit without each term for a particular stack")
    arguments = parser.parse_args()
    tables = Tables(arguments.data)
    cases = [*single_node(tables), *other_stacks(tables), *unloaded(tables), *multi_node(tables)]
    start, used = starting_point(tables), [one for one in cases if one.times["weight"]]
    shares = balanced([one.source for one in used])
    records = [
        one.run | one.times | {"weight": one.times["weight"] * share} for one, share in zip(used, shares, strict=True)
    ]
    whole = km.calibrate(records, start=start)
    fitted = compare(cases, lambda _: whole)
    print(
        whole, *(f"{line} ({len(points)}): {errors(points)}" for line, points in fitted.items()), sep="\n", flush=True
    )
    if arguments.quick:
        return
    runs = checked_runs(records)
    data = measurements_of([run for run in runs if run.times], start)[0]
    sources = np.array([one.source for one, run in zip(used, runs, strict=True) if run.times])

    @functools.cache
    def without(source):
        return with_constants(whole, data.fit(plain_fields(start), trust=sources != source))

    held_out = compare(cases, without)
    if arguments.save:
        tpot, ttft = (ends([p for p in of_field(held_out, name) if p.covered]) for name in ("tpot", "ttft"))
        ranges = dict(zip(("low", "high", "ttft_low", "ttft_high"), tpot + ttft, strict=True))
        whole.replace(name="", source=SOURCES, covers=WELL_MEASURED, widening=WIDENING, **ranges).save(arguments.save)
    report(fitted, held_out, without)
    if arguments.terms:
        ablations(data, plain_fields(start), sources)
    if arguments.plot:
        draw(held_out, arguments.plot)


if __name__ == "__main__":
    main()
