import csv
import io
import pickle

import numpy as np
import pytest
from support import ideal

import kvmath as km
from kvmath.cli.main import main

TRAFFIC = km.Traffic(rate="30 /s", input_tokens=km.Lognormal(median=1500, p90=4000), output_tokens=100)
LIMITS = {"ttft": "400 ms", "tpot": "20 ms"}


def within(served, percentile=95, slack=1.0):
    ttft, tpot = served.ttft_at(percentile), served.tpot_at(percentile)
    return ttft is not None and ttft.magnitude <= 0.4 * slack and tpot.magnitude <= 0.02 * slack


@pytest.fixture(scope="module")
def options():
    return km.fleet("llama-3.1-8b", {"h100": 2.5, "b200": "$5", "t4": 0.3}, TRAFFIC, **LIMITS)


def test_options_are_priced_and_come_cheapest_first(options):
    costs = [option.cost_per_hour for option in options]
    assert costs == sorted(costs)
    for option, row in zip(options, options.to_rows(), strict=True):
        assert option.cost_per_hour == {"h100": 2.5, "b200": 5}[row["hardware"]] * option.gpus
        assert option.cost_per_million_tokens == pytest.approx(option.cost_per_hour / (30 * 100 * 3600) * 1e6)
        assert "--max-model-len" in option.commands[0]
    assert "No option on t4" in options.notes[0]


def test_more_gpus_come_first_if_they_cost_less():
    """141 GB of weights take one B200 or two H200s."""
    load = km.Traffic(rate="0.2 /s", input_tokens=1000, output_tokens=20)
    found = km.fleet("llama-3.1-70b", {"b200": 5, "h200": 2}, load, gpus=2, exclude="pp, disaggregated")
    assert [(option.gpus, option.cost_per_hour) for option in found] == [(2, 4), (1, 5)]


def test_fleets_are_values(options):
    assert len({options, pickle.loads(pickle.dumps(options))}) == 1
    assert options[0] != options[1]


def test_a_context_limit_counts_long_answers_too():
    """One answer in fifty has 6,000 tokens, though the mean request has 1,218."""
    load = km.Traffic(rate="1 /s", input_tokens=1000, output_tokens=[100] * 49 + [6000])
    with pytest.raises(km.KvmathError, match="7,000 tokens"):
        km.fleet("llama-3.1-8b", {"h100": 1}, load, max_model_len=4096)
    rarer = load.replace(output_tokens=[100] * 499 + [6000])
    assert "longer than 4,096 tokens" in " ".join(
        km.fleet("llama-3.1-8b", {"h100": 1}, rarer, max_model_len=4096)[0].notes
    )


def test_the_picks_hold_in_a_replay_with_another_seed(options):
    assert all(within(km.replay(option.servers, TRAFFIC, requests=4000, seed=9), slack=1.1) for option in options)


def test_no_plain_layout_on_fewer_gpus_holds(options):
    fewest = min(row["gpus"] for row in options.to_rows() if row["hardware"] == "h100")
    for tp in 1, 2, 4:
        if copies := (fewest - 1) // tp:
            assert not within(km.forecast(km.Deployment("llama-3.1-8b", "h100", tp=tp, dp=copies), TRAFFIC), slack=0.9)


def test_a_bursty_trace_is_sized_by_its_replay(tmp_path):
    """Forty requests at once every 20 seconds: a mean rate that one GPU serves with ease."""
    lines = [f"{20 * burst + n / 1000},2000,20" for burst in range(10) for n in range(40)]
    (tmp_path / "bursts.csv").write_text("\n".join(["timestamp_s,input_tokens,output_tokens", *lines]))
    trace, given = km.load_trace(tmp_path / "bursts.csv"), {"ttft": "400 ms", "exclude": ["tp", "pp", "disaggregated"]}
    assert km.fleet("llama-3.1-8b", {"h100": 1}, trace.traffic(), **given)[0].gpus == 1
    (best,) = km.fleet("llama-3.1-8b", {"h100": 1}, trace, **given)
    held, fewer = (
        km.replay(best.servers.replace(dp=n, replicas=1), trace).ttft_at(95) for n in (best.gpus, best.gpus - 1)
    )
    assert best.ttft == held <= km.Quantity("400 ms") < fewer
    unlimited = km.fleet("llama-3.1-8b", {"h100": 1}, trace)[0]
    assert unlimited.ttft == km.replay(unlimited.servers, trace).ttft_at(95)


def test_a_tier_saves_the_gpus_that_sessions_need_only_for_their_prefixes():
    """128 contexts of 60K tokens are 940 GiB of KV, and an H100 has about 55 GiB for it."""
    agents = km.Sessions(count=128, context="60K", new_tokens=1000, output_tokens=100, pause="60 s")
    plain, tiered = (
        km.fleet("llama-3.1-8b", {"h100": 1}, agents, ttft="1 s", tier=tier)[0] for tier in (None, "scale-up")
    )
    assert plain.gpus >= 940 / 75 > 2 * tiered.gpus
    assert any("do not set up the tier" in note for note in tiered.notes)


def test_a_pair_draws_the_power_of_both_sides_and_obeys_littles_law():
    load = km.Traffic(rate="10 /s", input_tokens=8000, output_tokens=20)
    (pair,) = km.fleet("llama-3.1-8b", {"h100": 1}, load, exclude="aggregated, tp, pp")
    assert pair.power.magnitude == 700 * (pair.prefill.gpus + pair.decode.gpus)
    assert pair.concurrency == np.ceil(10 * (pair.forecast.ttft + 19 * pair.forecast.tpot).magnitude)


def test_of_two_layouts_on_as_many_gpus_the_simpler_is_chosen():
    """141 GB of weights take two H200s, and either TP2 or PP2 serves this load."""
    load = km.Traffic(rate="0.2 /s", input_tokens=1000, output_tokens=20)
    either, no_tp = (
        km.fleet("llama-3.1-70b", {"h200": 1}, load, gpus=2, exclude=kinds)[0].decode for kinds in ((), "tp")
    )
    assert [(server.tp, server.pp) for server in (either, no_tp)] == [(2, 1), (1, 2)]


def test_a_higher_percentile_takes_more_gpus():
    gpus = [
        km.fleet("llama-3.1-8b", {"h100": 1}, TRAFFIC, tpot="12 ms", percentile=p, exclude="disaggregated")[0].gpus
        for p in (50, 95)
    ]
    assert np.diff(gpus) > 0


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"gpus": 1}, "too much for the limit of gpus=1"),
        ({"tpot": "0.5 ms"}, "TPOT binds"),
        ({"ttft": "35 ms"}, "The nearest is"),
        ({"traffic": TRAFFIC.replace(input_tokens="1M")}, "Context binds"),
        ({"traffic": TRAFFIC.replace(input_tokens=km.Lognormal(median="50K", p90="120K"))}, "limit is 131,072"),
        ({"model": "kimi-k2", "gpus": 4}, "Memory binds"),
    ],
)
def test_an_empty_fleet_says_why(more, said):
    found = km.fleet(**{"model": "llama-3.1-8b", "prices": {"h100": 1}, "traffic": TRAFFIC} | more)
    assert not found
    assert said in found.notes[0]


def test_the_nearest_miss_is_the_layout_that_prefills_a_long_prompt_soonest():
    """One prompt in ten takes over 400 TFLOP, so two H100s need more than 200 ms for it even together."""
    load = km.Traffic(rate="0.1 /s", input_tokens=[1000] * 9 + [30_000], output_tokens=20)
    given = {"gpus": 2, "exclude": "pp, disaggregated", "calibration": ideal()}
    assert "The nearest is TP2," in km.fleet("llama-3.1-8b", {"h100": 1}, load, ttft="200 ms", **given).notes[0]


@pytest.mark.parametrize(
    "more",
    [
        {"prices": {}},
        {"prices": ["h100"]},
        {"prices": {"h100": -1}},
        {"prices": {"h100": float("nan")}},
        {"prices": {"h1000": 1}},
        {"traffic": 12},
        {"percentile": 0.95},
        {"max_model_len": 4096},
    ],
)
def test_bad_arguments_are_refused(more):
    with pytest.raises(km.KvmathError):
        km.fleet(**{"model": "llama-3.1-8b", "prices": {"h100": 1}, "traffic": TRAFFIC} | more)


def test_from_the_command_line(capsys, tmp_path):
    load = ["--rate", "5/s", "--input-tokens", "1K:3K", "--output-tokens", "100"]
    with pytest.raises(SystemExit):
        main(["fleet", "qwen3-8b", "h100=2.5", "L40S=$0.9", *load, "--csv", "--plot", str(tmp_path / "knee.png")])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["hardware"], row["cost_per_hour"]) for row in rows] == [("l40s", "0.9"), ("h100", "2.5")]
    assert (tmp_path / "knee.png").stat().st_size
    with pytest.raises(SystemExit, match="2"):
        main(["fleet", "qwen3-8b", "h100", *load])
    assert "h100=2.5" in capsys.readouterr().err
