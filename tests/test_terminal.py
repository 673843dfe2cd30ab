"""What a newcomer sees at 80 columns, in a REPL and on the command line."""

import pickle
import re
import shlex

import numpy as np
import pytest

import kvmath as km
from kvmath.cli.main import main


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main(shlex.split(line))
        return capsys.readouterr()[bool(status)]

    return run


def cells(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


@pytest.mark.parametrize(
    "asked",
    [
        lambda d: d.model,
        lambda d: d.hardware,
        lambda d: km.prefill(d, tokens="100k"),
        lambda d: km.decode(d, context="8k").explain(),
        lambda d: km.decode(d, context=["8k", "32k"]),
        lambda d: km.compare({tp: km.decode(d.replace(tp=tp), context="8k") for tp in (1, 2, 4, 8)}),
    ],
)
def test_a_repr_keeps_to_the_terminal_and_loses_no_figure(asked, glm, monkeypatch):
    result = asked(glm.replace(tp=8))
    narrow = repr(result)
    monkeypatch.setenv("COLUMNS", "500")
    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, repr(result).splitlines()))
    assert set(re.findall(r"\d[\d,.]*", narrow)) == set(re.findall(r"\d[\d,.]*", repr(result)))


def test_the_text_of_a_derivation_does_not_hang_on_the_terminal(llama, monkeypatch):
    narrow = str(km.decode(llama, context=9).explain())
    monkeypatch.setenv("COLUMNS", "500")
    assert str(km.decode(llama, context=9).explain()) == narrow


def test_a_wide_grid_goes_on_below_with_both_of_its_inputs(llama):
    rows = cells(repr(km.capacity(llama, context=["8k", "32k"])))
    assert [row[0] for row in rows].count("32,000") > 1
    grid = km.decode(llama, context=["8k", "32k"], batch=np.array([[1], [512]]))
    names = "floor", "serial", "throughput", "flops", "bytes", "intensity", "bound"
    first, second = (row[2:] for row in cells(repr(grid)) if row[:2] == ["32,000", "512"])
    assert first + second == [str(getattr(grid, name)[1, 1]) for name in names]


def test_the_catalogue_has_one_row_for_each_name(run):
    assert ["deepseek-v3", "671B", "37.6B", "627 GiB", "68.6 KiB/token", "163,840"] in cells(run("list models"))
    hardware = cells(run("list hardware"))
    assert ["FLOP/B", "GB/s"] in hardware
    assert ["b200", "178 GiB", "8 TB/s", "2.25 PFLOP/s", "281", "900", "1 kW"] in hardware


def test_fit_gives_its_verdict_and_fixes_before_its_notes(run):
    printed = run("fit llama-3.1-70b 4090 --context 8k")
    assert printed.index("It does not fit") < printed.index("--tp 8") < printed.index("* Assumed")


def test_like_notes_are_one(glm, llama):
    (savings,) = km.decode(glm.replace(tp=2, dp=4), context="8k").notes
    assert all(word in savings for word in ("skewed", "dispatch", "all-reduces", "L2"))
    (assumed,) = km.restore(llama, "nvme-of", tokens="32k").notes
    assert all(figure in assumed for figure in ("100 TB", "12.5 GB/s", "100 us"))


def test_a_sweep_says_what_its_figures_are_for(llama):
    assert "total: per GPU" in repr(km.kv_shard(llama.replace(tp=2), context=["8k", "32k"]))


@pytest.mark.parametrize(
    ("typed", "error", "advice"),
    [
        (lambda d: km.fit, AttributeError, "did you mean capacity?"),
        (lambda d: km.Q, AttributeError, "did you mean Quantity?"),
        (lambda d: km.cost, AttributeError, "did you mean token_cost?"),
        (lambda d: km.xyzzy, AttributeError, "dir(kvmath)"),
        (lambda d: km.kv_cache("qwen3-8b", "8k"), TypeError, "as kv_cache(model, *, context, batch=1, kv_dtype="),
        (lambda d: km.prefill(d, context="8k"), TypeError, "as prefill(deployment, *, tokens,"),
        (lambda d: km.decode(d, context=1).tokens_per_second, AttributeError, "did you mean throughput?"),
        (lambda d: km.decode(d, context=1).latency, AttributeError, "choose from floor, "),
        (lambda d: d.model.params, AttributeError, "did you mean parameters?"),
        (lambda d: d.hardware.hbm, AttributeError, "did you mean memory?"),
        (lambda d: d.replace(gpus=8), km.KvmathError, "did you mean tp or dp"),
        (lambda d: d.replace(tensor_parallel_size=8), km.KvmathError, "did you mean tp?"),
        (lambda d: d.replace(dtype="fp8"), km.KvmathError, "kv_dtype or weight_dtype"),
        (
            lambda d: d.replace(hardware="8xH200"),
            km.KvmathError,
            "name one GPU, 'H200',",
        ),
        (lambda d: d.replace(model="70B"), km.KvmathError, "did you mean llama-3.1-70b or llama-3.3-70b?"),
        (lambda d: d.hardware.replace(peak_flops="2 PFLOP/s"), km.KvmathError, "{'bf16': "),
        (lambda d: km.kv_cache(d, context=1), km.KvmathError, "give its .model"),
        (lambda d: km.restore(d, "ssd", tokens=1), km.KvmathError, "did you mean nvme-of?"),
        (lambda d: km.bandwidth_floor("1 GB", "nvme"), km.KvmathError, "did you mean nvme-of?"),
        (lambda d: km.bandwidth_floor("1 GB", "nvlink"), km.KvmathError, ".link_bandwidth"),
        (lambda d: km.bandwidth_floor(km.kv_shard(d, context=1), "h100"), km.KvmathError, "not a whole KvCache"),
        (lambda d: km.Quantity("8 B") * "2 GB", km.KvmathError, "write Quantity('2 GB')"),
        (lambda d: d.hardware.memory > "2 GB", km.KvmathError, "write Quantity('2 GB')"),
    ],
)
def test_a_first_guess_is_told_the_right_spelling(llama, typed, error, advice):
    with pytest.raises(error, match=re.escape(advice)):
        typed(llama)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("decode qwen3-8b h100", "did you mean roofline?"),
        ("models", "did you mean list?"),
        ("list gpus", "did you mean hardware?"),
        ("fit qwen3-8b 2xh100", "a tp of 2"),
        ("fit qwen3-8b h100 --dtype fp8", "--weight-dtype"),
        ("estimate qwen3-8b h100 --batch 8", "--concurrency"),
        ("plan qwen3-8b h100 --context 8k", "--input-tokens"),
    ],
)
def test_a_first_command_is_told_the_right_spelling(run, line, advice):
    assert advice in run(line, status=2)


def test_an_error_in_a_callers_own_function_is_left_as_it_is():
    with pytest.raises(TypeError, match=r"has no len\(\)$"):
        km.solve(len, 1)


def test_a_public_function_can_go_to_another_process():
    assert pickle.loads(pickle.dumps(km.decode)) is km.decode


def test_a_price_may_say_that_it_is_for_an_hour(llama):
    step = km.decode(llama, context=1)
    assert km.token_cost(step, price="$2.5/h") == km.token_cost(step, price=2.5)
    with pytest.raises(km.KvmathError):
        km.token_cost(step, price="$2.5/min")


def test_a_terminal_of_no_width_still_gets_its_answer(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "0")
    assert "10 GiB" in run("kv llama-3.1-70b --context 32K")


def test_a_number_stays_on_the_line_of_its_unit(llama):
    assert repr(llama.hardware).count("1.98 PFLOP/s") == 2


def test_a_quantised_model_says_so(llama):
    assert repr(km.load_model("deepseek-v3")).startswith("deepseek-v3: quantised from bf16, ")
    assert repr(llama.model).startswith("llama-3.1-8b: bf16, ")
