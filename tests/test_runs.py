"""Measured runs, from tables as people save them and from load generators' results."""

import json

import pytest

import kvmath as km

HEADER = "input_tokens,output_tokens,concurrency,tpot_ms"
RUNS = f"model,hardware,tp,{HEADER}\nllama-3.1-8b,h100,2,1000,200,4,6.5\n"

# Each tool's keys and nesting, cut down: vLLM 0.35, SGLang 1.0, AIPerf 0.13 and GuideLLM 0.8. The figures are made up.
VLLM = {
    "num_prompts": 10,
    "request_rate": "inf",
    "max_concurrency": 4,
    "completed": 10,
    "failed": 0,
    "total_input_tokens": 10_000,
    "total_output_tokens": 2000,
    "mean_ttft_ms": 40.0,
    "mean_tpot_ms": 6.5,
}
SGLANG = {key: VLLM[key] for key in VLLM.keys() - {"num_prompts", "failed"}} | {
    "request_rate": float("inf"),
    "mean_e2e_latency_ms": 1333.5,
    "concurrency": 3.9,
    "accept_length": None,
    "server_info": {"speculative_num_draft_tokens": None},
}


def aiperf(config=None, rate=2.9, **phase):
    warmup = {"name": "warmup", "kind": "warmup", "type": "concurrency", "concurrency": 1}
    measured = {"name": "profiling", "kind": "profiling", "type": "concurrency", "concurrency": 4} | phase
    return {
        "request_count": {"unit": "requests", "avg": 10.0},
        "request_throughput": {"unit": "requests/sec", "avg": rate},
        "request_latency": {"unit": "ms", "avg": 1333.5},
        "time_to_first_token": {"unit": "ms", "avg": 40.0},
        "inter_token_latency": {"unit": "ms", "avg": 6.5},
        "input_sequence_length": {"unit": "tokens", "avg": 1000.2},
        "output_sequence_length": {"unit": "tokens", "avg": 199.9},
        "input_config": config or {"phases": [warmup, measured]},
    }


def guidellm(*strategies, errored=0, in_flight=3.9):
    means = {
        "prompt_token_count": 1000,
        "output_token_count": 199.99999,
        "time_to_first_token_ms": 40,
        "time_per_output_token_ms": 6.6675,
        "inter_token_latency_ms": 6.5,
        "request_concurrency": in_flight,
    }
    metrics = {name: {"successful": {"mean": mean}, "total": {"mean": mean}} for name, mean in means.items()}
    metrics["request_totals"] = {"successful": 10, "errored": errored, "incomplete": 3}
    return {"benchmarks": [{"config": {"strategy": strategy}, "metrics": metrics} for strategy in strategies]}


FOUR_STREAMS = {"type_": "concurrent", "streams": 4, "rampup_duration": 0.0}
OLD_GUIDELLM = guidellm(FOUR_STREAMS)["benchmarks"][0]
OLD_GUIDELLM |= {"args": OLD_GUIDELLM.pop("config"), "request_totals": OLD_GUIDELLM["metrics"].pop("request_totals")}


@pytest.fixture
def load(tmp_path, llama):
    def load(*parts, name="runs.txt", deployment=llama):
        text = "".join(part if isinstance(part, str) else json.dumps(part) + "\n" for part in parts)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return km.load_runs(tmp_path / name, deployment)

    return load


def milliseconds(runs, name="tpot"):
    return pytest.approx([run[name].to("ms").magnitude for run in runs])


@pytest.mark.parametrize(
    "text",
    [
        RUNS,
        "My runs\n\n" + RUNS.replace(",", ";").replace("6.5", "6,5").replace("1000", "1.000") + ";;;\n",
        RUNS.replace(",", "\t").replace("tpot_ms", "TPOT (ms)").replace("1000", "1,000"),
        RUNS.replace("tpot_ms", "tpot,Notes").replace("6.5", "0.0065 s,warm"),
        "[H100] sweep\n# input_tokens is the mean\n# model, input_tokens, and so on\n" + RUNS + "# the end\n",
        "```\n| " + RUNS.replace(",", " | ").replace("\n", " |\n|---|---|\n| ", 1).rstrip() + " |\n```\n",
    ],
)
def test_a_table_of_runs(load, llama, text):
    (run,) = load(text, deployment=None)
    assert run.pop("tpot").to("ms").magnitude == pytest.approx(6.5)
    assert run == {"deployment": llama.replace(tp=2), "input_tokens": 1000, "output_tokens": 200, "concurrency": 4}


@pytest.mark.parametrize(
    ("separator", "cells", "times"),
    [
        (";", ["6,4", "7,925", "1.250"], [6.4, 7.925, 1250]),
        (";", ["7.925", "1,250", "6.4"], [7.925, 1250, 6.4]),
        (";", ["6,4", "7.9"], [6.4, 7.9]),
        ("\t", ["1 250,5", "1.250"], [1250.5, 1250]),
        (",", ["7.925"], [7.925]),
        (";", ["7.925", "12.250"], [7.925, 12.25]),
        (",", ['"1,250"', "6.4"], [1250, 6.4]),
    ],
)
def test_the_decimal_mark_is_settled_for_the_whole_table(load, separator, cells, times):
    rows = [HEADER.split(","), *(["1000", "200", "1", cell] for cell in cells)]
    assert milliseconds(load(*(separator.join(row) + "\n" for row in rows))) == times


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (RUNS.replace(",tp,", ",tensor,"), "'tensor'"),
        (RUNS.replace(",tp,", ",张量并行,"), "column '张量并行'"),
        (RUNS.replace(",tp,", ",tpot,"), "twice"),
        (RUNS.replace("6.5", "6,5"), "line 2: has 8 cells"),
        (RUNS.replace("6.5", '"1,250"'), "line 2.*ambiguous"),
        (RUNS.replace(",", ";").replace("tpot", "ttft").replace("6.5", "1.250"), "line 2.*ambiguous"),
        (HEADER.replace(",", ";") + "\n1;1;1;6,4\n1;1;1;6.4\n1;1;1;1.250\n", "line 4.*ambiguous"),
        (f"{HEADER}\n#N/A,200,1,6.4\n", "line 2: input_tokens"),
        ("\x1a", "is empty"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_unclear_table_is_refused(load, text, said):
    with pytest.raises(km.KvmathError, match=said):
        load(text)


def test_no_row_is_dropped_in_silence(load):
    assert milliseconds(load(f"notes,{HEADER}\n#1 baseline,1000,200,1,6.4\n#2,1000,200,8,7\n")) == [6.4, 7]
    (run,) = load(f"{HEADER}\n#1000,200,1,6.4\n1000,200,8,7\n")
    assert "left out (1, from line 2)" in run["notes"][0]


def test_names_mean_files_beside_the_table_but_not_other_folders(load, tmp_path, llama):
    (tmp_path / "h100").mkdir(), (tmp_path / "llama-3.1-8b").mkdir()
    (tmp_path / "mine.yaml").write_text("schema: 1\nbase: h200\n")
    assert load(RUNS)[0]["deployment"] == llama.replace(tp=2)
    assert load(RUNS.replace("h100", "mine.yaml"))[0]["deployment"].hardware == km.load_hardware("h200")


@pytest.mark.parametrize("path", ["~$runs.csv", None, "", "a\0b", 3, "x" * 5000])
def test_a_bad_path_raises_only_our_error(llama, path):
    with pytest.raises(km.KvmathError):
        km.load_runs(path, llama)


@pytest.mark.parametrize(
    "result",
    [
        VLLM,
        json.dumps([VLLM], indent=2),
        SGLANG,
        aiperf(),
        aiperf(concurrency_ramp={"duration": 0.1}),
        aiperf({"loadgen": {"concurrency": 4, "request_rate": None}}),
        guidellm(FOUR_STREAMS),
        {"benchmarks": [OLD_GUIDELLM]},
    ],
    ids=["vllm", "list", "sglang", "aiperf", "brief ramp", "old aiperf", "guidellm", "old guidellm"],
)
def test_every_tool_gives_the_same_run(load, llama, result):
    (run,) = load(result)
    assert (milliseconds([run]), milliseconds([run], "ttft")) == ([6.5], [40])
    del run["tpot"], run["ttft"]
    assert run == {"deployment": llama, "input_tokens": 1000, "output_tokens": 200, "concurrency": 4, "requests": 10}


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (VLLM | {"max_concurrency": None}, "not a closed loop"),
        (VLLM | {"request_rate": 5}, "not a closed loop"),
        (VLLM | {"ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 9}, "ramp-up"),
        (VLLM | {"completed": 0, "failed": 10, "mean_tpot_ms": float("nan")}, "every request failed"),
        (SGLANG | {"request_rate": "trace"}, "not a closed loop"),
        (SGLANG | {"total_input_tokens": 0}, "no counts"),
        (aiperf(type="poisson", rate=2), "not a closed loop"),
        (aiperf(concurrency_ramp={"duration": 8.0}, rate=1.5), "ramp-up"),
        (aiperf({"loadgen": {"concurrency": 4, "request_rate": 2}}), "not a closed loop"),
        (aiperf() | {"inter_token_latency": None, "time_to_first_token": None}, "streaming"),
        (guidellm({"type_": "constant", "rate": 2, "max_concurrency": 4}), "not a closed loop"),
        (guidellm(FOUR_STREAMS | {"rampup_duration": 6.0}, in_flight=1.8), "ramp-up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_result_is_skipped_with_a_note_or_refused_alone(load, result, said):
    (run,) = load(result, VLLM)
    assert "result 1 is skipped" in run["notes"][0]
    assert said in run["notes"][0]
    with pytest.raises(km.KvmathError, match=said):
        load(result)


@pytest.mark.parametrize(
    "result",
    [
        VLLM | {"failed": 2},
        VLLM | {"num_prompts": 12, "failed": None},
        SGLANG | {"errors": [""] * 10 + ["timeout"] * 2},
        aiperf() | {"error_request_count": {"unit": "requests", "avg": 2.0}},
        guidellm(FOUR_STREAMS, errored=2),
    ],
)
def test_failed_requests_are_noted(load, result):
    assert "2 of 12 requests failed" in load(result)[0]["notes"][0]


def test_a_loop_that_was_not_kept_full_is_noted(load):
    assert "2.5 requests were in flight, not 4" in load(SGLANG | {"concurrency": 2.5})[0]["notes"][0]


def test_a_requests_first_token_is_not_counted_twice_in_its_latency(load):
    """Ten requests of two tokens take 40 + 6.5 ms each. In 0.186 s, that is 2.5 at a time."""
    (run,) = load(VLLM | {"total_output_tokens": 20, "duration": 0.186})
    assert "2.5 requests were in flight" in run["notes"][0]


def test_speculation_and_prefix_hits_are_taken(load, llama):
    drafting = llama.replace(draft_tokens=3)
    results = (
        VLLM | {"spec_decode_acceptance_length": 2.5, "spec_decode_per_position_acceptance_rates": [0.8, 0.5, 0.2]},
        SGLANG | {"accept_length": 2.5, "server_info": {"speculative_num_draft_tokens": 4}},
        aiperf() | {"spec_decode_token_weighted_acceptance_length": {"avg": 2.5}},
    )
    for run in *load(*results, deployment=drafting), *load(*results[:2]):
        assert (run["acceptance_length"], run["deployment"]) == (2.5, drafting)
    with pytest.raises(km.KvmathError, match=r"result 3.*draft_tokens"):
        load(*results)
    assert load(SGLANG | {"cache_report": {"cache_hit_rate_pct": 50.0}})[0]["prefix_hit"] == 0.5


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ((VLLM, json.dumps(VLLM)[:-9] + "\n", VLLM), "line 2: is not valid JSON"),
        (("// exported\n", VLLM), "line 1: is not valid JSON"),
        ((VLLM, VLLM | {"completed": "many"}), "result 2: completed"),
        (({"other": 1},), "is not a result of"),
    ],
)
def test_a_broken_result_is_blamed_on_its_own_line(load, parts, said):
    with pytest.raises(km.KvmathError, match=said):
        load(*parts, name="b.json")
