import csv
import io
import itertools
import json
import pickle
import shlex
from collections import Counter

import numpy as np
import pytest
from support import ideal

import kvmath as km
from kvmath.cli.main import main
from kvmath.planning.layouts import kinds_of, offloading, replicated
from kvmath.specs.view import view_of

LOAD = {"input_tokens": 2048, "output_tokens": 512}
FIGURES = "ttft", "ttft_loaded", "tpot", "throughput"


def flag(command, name):
    words = shlex.split(command)
    return int(words[words.index(f"--{name}") + 1])


@pytest.fixture(scope="module")
def llama_plan():
    return km.plan("llama-3.1-70b", "h100", gpus=16, **LOAD, ttft="1 s", tpot="25 ms")


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("llama-3.1-70b", {"gpus": 16}),
        ("qwen3.5-122b-a10b", {"gpus": 6, "draft_tokens": 1}),
        ("glm-5.3", {"gpus": 16, "kv_dtype": "fp8", "tier": "host-pcie5"}),
    ],
)
def test_each_option_is_what_estimate_says_of_its_servers_and_keeps_the_limits(model, more):
    options = km.plan(model, "h200", **LOAD, ttft="1 s", tpot="40 ms", **more)
    assert {option.disaggregated for option in options} == {True, False}
    assert any(option.decode.kv_placement for option in options) == ("tier" in more)
    for option in options[:: max(1, len(options) // 12)]:
        served = km.estimate(option.servers, **LOAD, concurrency=option.concurrency)
        for name in FIGURES:
            assert getattr(option, name).magnitude == pytest.approx(getattr(served, name).magnitude)
        assert option.ttft <= option.ttft_loaded <= km.Quantity("1 s")
        assert option.tpot <= km.Quantity("40 ms")
        assert option.gpus == option.servers.gpus <= more["gpus"]
        for side, command in zip((option.prefill, option.decode), option.commands, strict=False):
            assert flag(command, "max-model-len") == side.max_model_len
            assert km.vllm_startup(side).fits
    assert "throughput" in options.explain()
    assert "tpot" in options[0].tpot.explain()


@pytest.mark.parametrize(("limit", "figure"), [("tpot", "tpot"), ("ttft", "ttft_loaded")])
def test_an_option_runs_at_the_highest_concurrency_within_a_limit(limit, figure):
    most = {"tpot": "20 ms", "ttft": "200 ms"}[limit]
    (option,) = km.plan("llama-3.1-8b", "h100", gpus=1, **LOAD, **{limit: most})
    one_more = km.estimate(option.servers.replace(max_num_seqs=None), **LOAD, concurrency=option.concurrency + 1)
    assert getattr(option, figure) <= km.Quantity(most) < getattr(one_more, figure)


@pytest.mark.parametrize(("ttft", "tpot"), [(0.4, 0.012), (0.15, 1)])
def test_no_split_of_the_gpus_beats_the_best_pair(ttft, tpot):
    """Against every split of eight GPUs into TP1 servers, at every concurrency."""
    limits = {"ttft": f"{ttft} s", "tpot": f"{tpot} s"}
    (best,) = km.plan("llama-3.1-8b", "h100", gpus=8, **LOAD, **limits, exclude="tp, pp, aggregated")
    one, most = km.Deployment("llama-3.1-8b", "h100"), 0
    for prefill in range(1, 8):
        pair = km.Disaggregated(one.replace(dp=prefill), one.replace(dp=8 - prefill))
        served = km.estimate(pair, **LOAD, concurrency=np.arange(1, 600))
        within = (served.ttft_loaded.magnitude <= ttft) & (served.tpot.magnitude <= tpot)
        most = max(most, served.throughput.magnitude[within].max())
    assert best.throughput.magnitude == pytest.approx(most, rel=0.01)


def test_only_an_aggregated_line_is_limited_to_its_planned_batch():
    """More requests would break the TPOT limit. A pair's decode batch rises and falls about its mean."""
    options = km.plan("llama-3.1-8b", "h100", gpus=2, **LOAD, tpot="7 ms", exclude="tp, pp", calibration=ideal())
    alone, pair = sorted(options, key=lambda option: option.disaggregated)
    assert flag(alone.commands[0], "max-num-seqs") == alone.concurrency / 2
    assert not any("--max-num-seqs" in line for line in pair.commands)


def test_drafts_meet_a_tpot_limit_that_is_shorter_than_a_step():
    """Reading 15 GB of weights takes 4.5 ms, and gives three tokens."""
    given = {"draft_tokens": 3, "acceptance_length": 3, "exclude": "tp, pp", "calibration": ideal()}
    options = km.plan("llama-3.1-8b", "h100", gpus=2, **LOAD, tpot="2 ms", **given)
    assert {option.disaggregated for option in options} == {True, False}
    assert all(0.0045 / 3 < option.tpot.magnitude <= 0.002 for option in options)


def test_at_most_two_options_decode_on_one_layout():
    options = km.plan("llama-3.1-8b", "h100", gpus=8, **LOAD, exclude="pp, dcp")
    assert max(Counter(option.decode.tp for option in options).values()) == 2


def test_a_plan_runs_more_requests_than_the_engines_default_if_the_pool_holds_them():
    """vLLM allows 256 on an A100. Its pool holds thousands this short, and a plan goes up to 1,024."""
    (option,) = km.plan("llama-3.1-8b", "a100", gpus=1, input_tokens=16, output_tokens=64, calibration=ideal())
    assert 256 < option.concurrency == flag(option.commands[0], "max-num-seqs") <= 1024


def test_a_plan_stays_within_the_engines_pool():
    (option,) = km.plan("qwen3.5-27b", "h100", gpus=1, **LOAD, draft_tokens=3)
    assert option.concurrency <= km.vllm_startup(option.decode, max_model_len=2560).concurrency_per_rank


@pytest.mark.parametrize(
    ("model", "limits", "budgets"),
    [
        ("llama-4-scout", {"tpot": "100 ms", "ttft": "300 ms"}, range(4, 10)),
        ("llama-3.1-8b", {"tpot": "10 ms"}, range(1, 13)),
        ("qwen3-32b", {}, range(60, 66)),
        ("llama-3.1-70b", {"tpot": "30 ms"}, range(14, 18)),
    ],
)
def test_more_gpus_never_give_a_worse_first_option(model, limits, budgets):
    rates = [km.plan(model, "h100", gpus=gpus, **LOAD, **limits)[0].throughput for gpus in budgets]
    assert rates == sorted(rates)


def test_the_simpler_layout_wins_unless_another_leads_by_its_doubt():
    options = km.plan("llama-3.1-8b", "h100", gpus=8, input_tokens=1500, output_tokens=300)
    rates = [option.throughput.magnitude for option in options]
    assert (options[0].decode.pp, options[0].disaggregated) == (1, False)
    assert all(rate >= 0.75 * max(rates[place:]) for place, rate in enumerate(rates))


def test_a_pair_must_lead_by_three_percent():
    """As docs/planning.md says. The first option is left out, since a plan on fewer GPUs may supply it."""
    held_back = 0
    for tpot in "12 ms", "20 ms", "25 ms":
        options = km.plan("llama-3.1-8b", "h100", gpus=8, **LOAD, tpot=tpot, exclude="pp, dcp")[1:]
        credited = [option.throughput.magnitude * (0.97 if option.disaggregated else 1) for option in options]
        assert credited == sorted(credited, reverse=True)
        held_back += sum(a.throughput < b.throughput for a, b in itertools.pairwise(options))
    assert held_back


def test_a_pair_is_held_to_what_its_decode_side_can_take_in():
    """A prompt's KV is 1 GiB, so one decode GPU takes in one a second, however many send."""
    gpu = km.load_hardware("h100").replace(gpus_per_node=1, network_bandwidth="1 GiB/s")
    load = {"input_tokens": 8192, "output_tokens": 64}
    options = km.plan("llama-3.1-8b", gpu, gpus=5, **load, exclude="tp, pp, aggregated")
    assert options
    for option in options:
        served = km.estimate(option.servers, **load, concurrency=option.concurrency)
        assert option.throughput.magnitude == pytest.approx(served.throughput.magnitude)
        assert option.throughput.magnitude < 64 * option.decode.gpus
        assert option.prefill.gpus == option.decode.gpus  # each end of the link has one adapter


def test_a_pair_stays_in_one_node_if_the_network_would_hold_it_back():
    """A prompt's KV is 1 GiB, so two nodes pass two a second. One GPU prefills a prompt in about 0.13 s."""
    gpu = km.load_hardware("h100").replace(gpus_per_node=2, network_bandwidth="1 GiB/s")
    load = {"input_tokens": 8192, "output_tokens": 64, "calibration": ideal()}
    (option,) = km.plan("llama-3.1-8b", gpu, gpus=4, **load, exclude="tp, pp, aggregated")
    assert option.gpus == 2
    assert option.throughput.magnitude / 64 == pytest.approx(0.95 / 0.133, rel=0.05)


def test_each_rank_of_a_prefill_server_sends_over_its_own_link():
    """A prompt's KV is 8,192 x 48 layers x 2 KiB, so each GPU sends or takes in one a second, and may be 95% busy."""
    gpu = km.load_hardware("h100").replace(gpus_per_node=2, network_bandwidth="768 MiB/s", memory="48 GiB")
    model = km.load_model("qwen3-30b-a3b")  # 61 GB, so a server takes both GPUs of a node
    load = {"input_tokens": 8192, "output_tokens": 64, "calibration": ideal()}
    (option,) = km.plan(model, gpu, gpus=4, **load, exclude="tp, pp, aggregated")
    assert option.throughput.magnitude / 64 == pytest.approx(0.95 * 2, rel=0.02)


def test_servers_share_a_pooled_tiers_size_and_bandwidth(glm):
    """Four servers of eight GPUs, on 24 TB that give 4 TB/s in all."""
    one = offloading(glm.replace(tp=8), km.load_tier("scale-up"), 32)
    for servers, size, bandwidth in (one, "6 TB", "1 TB/s"), (replicated(view_of(one), 3), "18 TB", "3 TB/s"):
        tier = servers.kv_placement.tier
        assert (tier.capacity, tier.total_bandwidth) == (km.Quantity(size), km.Quantity(bandwidth))


@pytest.mark.parametrize(("gpus", "layout", "lines"), [(8, "DP8", 1), (9, "9 x TP1", 9)])
def test_copies_that_one_host_holds_start_with_one_line(gpus, layout, lines):
    (option,) = km.plan("llama-3.1-8b", "h100", gpus=gpus, **LOAD, exclude="tp, pp, disaggregated")
    assert option.to_rows()[0]["layout"] == layout
    assert option.servers.replicas == lines
    assert f"{lines} x  vllm serve" in repr(option)


def test_a_server_is_not_split_between_two_hosts():
    """A host of eight holds two servers of three GPUs, so two hosts hold four and not five."""
    options = km.plan("llama-3.1-8b", "h100", gpus=16, **LOAD, exclude=["tp", "disaggregated"])
    assert [option.gpus for option in options if option.decode.pp == 3] == [12]


@pytest.mark.parametrize("kind", ["tp", "pp", "dp", "ep", "pcp", "dcp"])
def test_exclude_drops_one_kind(kind):
    def most(options):
        sides = [side for option in options for side in (option.prefill, option.decode)]
        return max(side.dp // side.replicas if kind == "dp" else getattr(side, kind) + (kind == "ep") for side in sides)

    load = {"gpus": 4, **LOAD, "weight_dtype": "nvfp4"}
    assert most(km.plan("deepseek-v3", "b200", **load)) > 1
    assert most(km.plan("deepseek-v3", "b200", **load, exclude=[kind.upper()])) == 1


def test_a_server_that_fills_one_node_is_not_multi_node(llama):
    assert [kinds_of(view_of(llama.replace(tp=tp))) for tp in (8, 16)] == [{"tp"}, {"tp", "multi-node"}]


def test_exclude_drops_servers_that_span_nodes():
    options = km.plan("llama-3.1-70b", "h100", gpus=16, **LOAD, exclude="multi-node, pp, dcp, disaggregated")
    assert max(option.decode.tp for option in options) == 8


def test_the_context_limit_is_the_longest_that_fits_unless_given():
    def limit(gpu, **more):
        return flag(km.plan("llama-3.1-8b", gpu, gpus=1, **LOAD, **more)[0].commands[0], "max-model-len")

    assert limit("h100") == 131_072
    assert 16_384 <= limit("rtx-4090") <= (24 - 15) * 2**30 / 131_072  # what the weights leave, at 128 KiB a token
    assert limit("h100", max_model_len="8K") == 8192
    assert "Memory binds" in km.plan("llama-3.1-8b", "rtx-4090", gpus=1, **LOAD, max_model_len="128K").notes[0]


def test_a_prefill_side_with_little_memory_gets_a_limit_that_it_holds():
    load = {"input_tokens": 100_000, "output_tokens": 1024, "prefix_hit": 0.9, "kv_dtype": "fp8"}
    options = km.plan("glm-5.3", "h200", gpus=16, **load, exclude="aggregated, pp, pcp")
    assert any("Memory is tight" in note for option in options for note in option.notes)
    for option in options:
        assert km.vllm_startup(option.prefill, max_model_len=flag(option.commands[0], "max-model-len")).fits


def test_an_engines_release_is_pinned():
    """NIXL takes a PP prefill only from 0.35."""

    def pipelined(engine):
        options = km.plan("llama-3.1-8b", "h100", gpus=4, **LOAD, engine=engine, exclude=["aggregated"])
        return "cannot pair" not in options.why_not("prefill PP2; decode TP1")

    assert (pipelined("vllm 0.33"), pipelined("vllm 0.35")) == (False, True)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"gpus": 1}, "Memory binds"),
        ({"input_tokens": "1M"}, "Context binds"),
        ({"max_model_len": "1M"}, "Context binds"),
        ({"ttft": "1 ms", "tpot": "1 s"}, "TTFT binds"),
        ({"tpot": "1 ms"}, "TPOT binds"),
        ({"ttft": "1 ms", "tpot": "1 ms"}, "Both limits bind"),
        ({"gpus": 2, "exclude": "aggregated"}, "No pair"),
        ({"model": "glm-5.3", "hardware": "a100"}, "does not run this"),
    ],
)
def test_an_empty_plan_says_what_binds(more, said):
    options = km.plan(**{"model": "llama-3.1-70b", "hardware": "h100", "gpus": 8} | LOAD | more)
    assert not options
    assert said in repr(options)
    assert options.to_rows() == []


def test_the_nearest_miss_is_the_fastest_layout():
    fastest = km.estimate(km.Deployment("llama-3.1-70b", "h100", tp=8), **LOAD).tpot
    assert f"{fastest}, with TP8" in km.plan("llama-3.1-70b", "h100", gpus=8, **LOAD, tpot="1 ms").notes[0]


def test_the_nearest_miss_in_memory_counts_the_requests_kv():
    """DCP8 has TP8's weights, and an eighth of 16,384 tokens x 61 layers x 576 values x 2 B."""
    options = km.plan("deepseek-v3", "h100", gpus=8, input_tokens=16_000, output_tokens=384, exclude="pp, pcp")
    assert all(words in options.notes[0] for words in ("TP8 x DCP8, the nearest", "needs 137 MiB"))


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        ("TP3", "does not divide the 64 heads"),
        ("tp=16, pp=2", "takes 32 GPUs"),
        ("prefill TP4; decode TP16", "takes 20 GPUs"),
        ("TP1", "Memory binds"),
        ("PP4", "misses a limit"),
        ("prefill TP4; decode TP2 x PP2", "cannot pair"),
        ("TP4 x PP3", "not a usual layout"),
        ("TP8 + HiSparse", "tier"),
    ],
)
def test_a_plan_says_why_a_layout_is_absent(llama_plan, layout, said):
    assert said in llama_plan.why_not(layout)


def test_each_layout_in_the_table_is_found_by_its_name(llama_plan):
    for place, row in enumerate(llama_plan.to_rows(), 1):
        said, share = llama_plan.why_not(row["layout"]), row["throughput_token_per_s"] / llama_plan[0].throughput.m
        assert said.startswith(f"It is option {place} of")
        assert f" {share:.0%} of the first" in said


@pytest.mark.parametrize(
    "more",
    [
        {"exclude": ["ppp"]},
        {"exclude": 3},
        {"exclude": "aggregated,disaggregated"},
        {"engine": "tgi"},
        {"max_model_len": 2500},
        {"kv_dtype": "int4"},
        {"gpus": 5000},
    ],
)
def test_bad_arguments_are_refused(more):
    with pytest.raises(km.KvmathError):
        km.plan("llama-3.1-8b", "h100", **{"gpus": 2} | LOAD | more)


@pytest.mark.parametrize("layout", ["", "x", "TP", "TP4; TP4; TP4", "tensor 4", 4])
def test_a_layout_that_cannot_be_read_is_refused(llama_plan, layout):
    with pytest.raises(km.KvmathError, match="needs a layout"):
        llama_plan.why_not(layout)


def test_commands_keep_a_name_as_one_word():
    model = km.load_model("llama-3.1-8b").replace(checkpoint="my model's $(path)")
    assert shlex.split(km.plan(model, "h100", gpus=1, **LOAD)[0].commands[0])[:3] == ["vllm", "serve", model.checkpoint]


def test_plans_are_values():
    first, again, other = (km.plan("qwen3-8b", "h100", gpus=2, input_tokens=n, output_tokens=9) for n in (90, 90, 91))
    assert first == again == pickle.loads(pickle.dumps(first)) != other
    assert (hash(first), first.index(again[1]), len({*first, *again})) == (hash(again), 1, len(first))


def test_a_plan_passes_between_processes(llama_plan):
    assert repr(pickle.loads(pickle.dumps(llama_plan))[0]) == repr(llama_plan[0])


def test_csv_has_every_option_and_json_the_best(llama_plan, capsys):
    line = "plan llama-3.1-70b h100 --gpus 16 --input-tokens 2K --output-tokens 512 --ttft 1s --tpot 25ms --price 2"
    with pytest.raises(SystemExit):
        main([*line.split(), "--csv"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [float(row["ttft_loaded_s"]) for row in rows] == [option.ttft_loaded.magnitude for option in llama_plan]
    hours = 1e6 / float(rows[0]["throughput_token_per_s"]) / 3600
    assert float(rows[0]["cost_per_million_tokens"]) == pytest.approx(hours * 2 * int(rows[0]["gpus"]))
    with pytest.raises(SystemExit):
        main([*line.split(), "--json", "--top", "2", "--exclude", "pp", "--why-not", "TP8 x PP2"])
    data = json.loads(capsys.readouterr().out)
    assert (len(data["options"]), data["why_not"]) == (2, "It is excluded: pp.")


def test_the_plot_names_only_the_frontier(llama_plan):
    spots = {
        row["layout"].replace("; ", "\n"): (1 / row["tpot_s"], row["throughput_token_per_s"])
        for row in llama_plan.to_rows()
    }
    named = [spots[text.get_text()] for text in km.plot.plan(llama_plan).texts]
    assert named
    assert not any(x > speed and y > rate for speed, rate in named for x, y in spots.values())
