"""Working through a caller's arithmetic, models from memory, and what-ifs."""

import math
import random

import numpy as np
import pytest

import kvmath as km

Q = km.Quantity
SEVENTY = {"parameters": "70B", "layers": 80, "kv_heads": 8, "head_dim": 128}


def cache(context="32K"):
    return km.kv_cache("llama-3.1-70b", context=context).total


def at(quantity, context):
    formula = quantity.formula("context")
    return float(formula.subs(formula.free_symbols.pop(), context))


def test_arithmetic_is_one_more_line_of_working():
    time = (Q("140 GB") + 8 * cache()) / Q("4 TB/s")
    assert time.explain().endswith("(140 GB + 8 × attention) / 4 TB/s = (140 GB + 8 × 10.74 GB) / 4 TB/s = 56.47 ms")
    assert at(time, 1000) == pytest.approx((140e9 + 8 * 327_680_000) / 4e12)


@pytest.mark.parametrize(
    "worked",
    [
        lambda size: Q("80 GB") - size.to("MiB") / 3,
        lambda size: Q("80 GB") // size,
        lambda size: 1 / (size / Q("400 Gb/s")).to("ms"),
        lambda size: 1 - size / Q("80 GB"),
        lambda size: np.int64(3) * size + size * np.float64(0.5),
        lambda size: sum([size, size, -size]),
        lambda size: abs(Q("1 GB") - size),
        lambda size: (size**2) ** 0.5,
        lambda size: (size / Q("1 GB/s") * Q("700 W")).to_base_units(),
    ],
)
def test_a_formula_follows_each_operator(worked):
    for context in 1000, 50_000:
        assert at(worked(cache()), context) == pytest.approx(
            worked(Q(327_680 * context, "B")).to_root_units().magnitude
        )


def test_two_results_of_one_name_stay_apart(llama):
    slower = km.decode(llama, context="64K").floor / km.decode(llama, context=1).floor
    assert "result = floor / floor_2 = 7.04" in slower.explain(detail="brief")
    assert {str(symbol) for symbol in slower.formula("context").free_symbols} == {"context", "context_2"}


def test_arithmetic_on_arrays_explains_its_first_point():
    for size in cache(["32K", "64K"]) * 2, np.array([2, 4]) * cache():
        assert "20 GiB\nThis is the working for the first point" in size.explain()


def test_a_long_loop_gives_no_formula_in_place_of_a_partial_one():
    total = sum(cache(n) for n in range(1, 300))
    with pytest.raises(km.KvmathError, match="100 operations"):
        (total + cache()).formula("context")
    assert "size / bandwidth" in km.bandwidth_floor(total, "1 GB/s").explain()


def test_a_format_applies_to_the_number_as_printed():
    assert f"{cache():.1f}, {cache() / Q('4 TB/s'):.2f}, {cache() / Q('80 GiB'):.1%}" == "10.0 GiB, 2.68 ms, 12.5%"
    assert f"{cache(['16K', '32K']):.1f}, {cache():,d}" == "[5.0 10.0] GiB, 10,737,418,240 B"


def test_ops_print_as_a_table(llama):
    lines = repr(km.decode(llama, context=9).ops).splitlines()
    assert [line.split()[0] for line in lines] == ["op", "projections", "attention", "mlp", "lm_head"]


def test_a_brief_prefill_has_the_real_cache_and_two_flops_a_parameter(llama):
    brief = km.prefill(llama, tokens="2K").explain(detail="brief")
    assert "weights + kv + activations = 13.98 GiB + 256 MiB + 1 GiB" in brief  # 2,048 x 128 KiB of KV
    in_layers = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    assert f"2 FLOP/token × {in_layers:,} × 2,048 token" in brief


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: km.weight_bytes("llama-3.1-8b", weight_dtype="AWQ"), "write int4"),
        (lambda: km.Deployment("llama-3.1-8b", "b200", weight_dtype="fp4"), "write nvfp4 or mxfp4"),
        (lambda: km.bandwidth_floor("1 GB", "400G"), "400 Gb/s"),
        (lambda: km.bandwidth_floor(km.kv_bytes_per_token("llama-3.1-8b") * 9, "h100"), "4096 tokens"),
        (lambda: km.transformer(layers=2, latent_dim=512), "rope_dim"),
        (lambda: km.transformer(layers=2, head_dim=64), "kv_heads"),
        (lambda: km.transformer(**SEVENTY, experts=8), "active_experts"),
        (lambda: km.transformer(**SEVENTY, query_rank=8), "latent_dim"),
        (lambda: km.transformer(**SEVENTY, shared_experts=1), "with experts"),
        (lambda: km.transformer(**SEVENTY, experts=8, active_experts=2, dense_layers=1), "dense_ffn"),
        (lambda: km.transformer(**SEVENTY, ffn=8), "not both"),
        (lambda: km.transformer(**SEVENTY | {"parameters": 70}), "'70B'"),
        (lambda: km.transformer(**SEVENTY | {"parameters": "70 GB"}), "'70B'"),
        (lambda: km.compare([cache()]), "labels"),
        (lambda: km.compare({"a": cache(), "b": Q("1 s")}), "like the first"),
        (lambda: km.compare({"a": cache([1, 2])}), "sweep"),
        (lambda: km.sensitivity(km.capacity, km.Deployment("llama-3.1-8b", "h100")), "whole Capacity"),
    ],
)
def test_an_error_gives_the_right_spelling(mistake, advice):
    with pytest.raises(km.KvmathError, match=advice):
        mistake()


def test_a_size_for_each_token_matches_a_bare_size():
    each = km.kv_bytes_per_token("llama-3.1-70b")
    assert km.matches(each, "320 KiB")
    assert not km.matches(each, "320 kB")
    with pytest.raises(TypeError, match="KiB/token"):
        each.to("KiB")


def test_a_size_gives_the_whiteboard_figures():
    model = km.transformer(**SEVENTY)
    assert km.weight_bytes(model) == Q("140 GB")
    assert km.weight_bytes(model, weight_dtype="8 bit").magnitude == pytest.approx(70e9, rel=0.001)
    step = km.decode(km.Deployment(model, "h200"), context=1)
    assert (step.bytes.magnitude, step.flops.magnitude) == pytest.approx((140e9, 140e9), rel=0.001)
    assert any("hidden 8,192, heads 64" in note for note in step.notes)
    assert km.capacity(km.Deployment(model, "h100", tp=8, weight_dtype="fp8"), context="8K").fits


def test_a_size_is_met_exactly_whatever_else_is_given():
    rng = random.Random(0)
    for _ in range(60):
        size = rng.randrange(3 * 10**9, 10**12)
        shapes = rng.choice([{"kv_heads": rng.choice([1, 4, 8]), "head_dim": 128}, {"latent_dim": 512, "rope_dim": 64}])
        optional = {"hidden": 2048}, {"vocab": 32_000}, {"tied_embeddings": True}, {"experts": 64, "active_experts": 4}
        for more in rng.sample(optional, rng.randrange(5)):
            shapes |= more
        assert km.transformer(parameters=size, layers=rng.randrange(16, 64), **shapes).parameters == size


def test_mla_and_experts_from_shapes():
    assert km.kv_bytes_per_token(km.transformer(layers=61, latent_dim=512, rope_dim=64)) == Q("70272 B/token")
    mixtral = km.transformer(
        layers=32, heads=32, kv_heads=8, head_dim=128, hidden=4096, ffn=14336, vocab=32_000, experts=8, active_experts=2
    )
    assert (round(mixtral.parameters / 1e9, 1), round(mixtral.active_parameters / 1e9, 1)) == (46.7, 12.9)


def test_deepseek_v3_by_hand_has_its_published_size():
    """671B, of which 37B are active, by arXiv:2412.19437."""
    attention = {"layers": 61, "hidden": 7168, "heads": 128, "latent_dim": 512, "rope_dim": 64, "query_rank": 1536}
    moe = {"experts": 256, "active_experts": 8, "shared_experts": 1, "dense_layers": 3, "dense_ffn": 18432}
    model = km.transformer(**attention, **moe, ffn=2048, vocab=129_280)
    assert (model.parameters // 10**9, model.active_parameters // 10**9) == (671, 37)
    assert model.parameters == km.load_model("deepseek-v3").parameters
    sized = km.transformer(**attention, **moe, parameters=model.parameters, vocab=129_280)
    assert sized.layers == model.layers


def test_a_comparison_has_ratios_to_the_first_and_keeps_labels_as_text(llama):
    gpus = {"<b>|old": "h100", "new": "h200", "small": "rtx-4090", "large": "b200", "older": "a100"}
    both = km.compare({k: km.decode(llama.replace(hardware=gpu), context="128K") for k, gpu in gpus.items()})
    assert f"({3.35 / 4.8:.3f}x)" in repr(both).splitlines()[2]
    assert "small: This load does not fit" in repr(both)
    assert [row["label"] for row in both.to_rows()] == list(gpus)
    assert r"|  | \<b\>\|old | new | small | large | older |" in both.to_markdown()
    assert "&lt;b&gt;|old" in both._repr_html_()


def test_quantities_are_compared_in_one_unit():
    both = km.compare({"a": Q("1 GB"), "b": Q("500 MB")})
    assert "(0.5x)" in repr(both)
    assert both.to_rows() == [{"label": "a", "value_B": 1e9}, {"label": "b", "value_B": 5e8}]


def test_sensitivity_gives_the_exponents_of_a_power_law(llama):
    found = km.sensitivity(lambda d: km.ridge_point(d.hardware) * d.hardware.bandwidth**-1, llama)
    assert list(found.items())[:3] == [("bandwidth", -2), ("peak_flops", 1), ("memory", 0)]
    pair = km.Disaggregated(llama, llama)
    assert km.sensitivity(lambda p: p.prefill.hardware.memory * p.decode.hardware.memory, pair)["memory"] == 2


def test_sensitivity_is_infinite_where_a_model_stops_fitting(llama):
    tight = llama.replace(hardware=llama.hardware.replace(memory="18 GB", architecture=None))
    assert km.sensitivity(lambda d: max(0, d.hardware.memory.magnitude - 17e9), tight)["memory"] == math.inf


@pytest.mark.parametrize("model", ["llama-3.1-8b", "glm-5.3", "deepseek-v4-flash", "gemma-4-26b-a4b", "qwen3.5-27b"])
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dp": 2, "pp": 2, "draft_tokens": 2}, {"pcp": 2, "dcp": 2}])
def test_a_grid_agrees_with_each_of_its_points(model, layout):
    d, batches, lengths = km.Deployment(model, "b200", **layout), [1, 7, 900], [1, 3000, 200_000]
    for step in (lambda b, n: km.decode(d, batch=b, context=n)), (lambda b, n: km.prefill(d, batch=b, tokens=n)):
        rows = step(np.array(batches)[:, None], lengths).to_rows()
        for row, (alone,) in zip(rows, (step(b, n).to_rows() for b in batches for n in lengths), strict=True):
            names = "floor_s", "floor_low_s", "flops_FLOP", "bytes_B"
            assert row["bound"] == alone["bound"]
            assert [row[name] for name in names] == pytest.approx([alone[name] for name in names], rel=1e-12)


def test_a_grid_of_several_blocks_is_whole(llama):
    floors = km.decode(llama, batch=np.arange(1, 1501)[:, None], context=range(1, 1501)).floor.magnitude
    for n in 1, 699, 700, 1500:
        assert floors[n - 1, n - 1] == pytest.approx(km.decode(llama, batch=n, context=n).floor.magnitude)


def test_options_of_a_plan_are_compared():
    best, other = km.plan("qwen3-8b", "h100", gpus=2, input_tokens=1000, output_tokens=100)[:2]
    assert f"({float(other.throughput / best.throughput):.3g}x)" in repr(km.compare({"best": best, "other": other}))


def test_a_floor_over_a_file_takes_a_gpu_or_a_tier(tmp_path):
    (gpu := tmp_path / "gpu.yaml").write_text("schema: 1\nbandwidth: 2 GB/s\n")
    (tier := tmp_path / "tier.yaml").write_text("schema: 1\ncapacity: 1 TB\nbandwidth_per_gpu: 4 GB/s\n")
    assert [km.bandwidth_floor("8 GB", over) for over in (gpu, tier)] == [Q("4 s"), Q("2 s")]
