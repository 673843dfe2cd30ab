import pytest
from support import GIB, measurements

import kvmath as km


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_specs_and_verdicts_match_the_device(gpu):
    data, spec = measurements(gpu), km.load_hardware(gpu)
    assert (spec.memory.magnitude, spec.l2.magnitude) == (data["total_memory_bytes"], data["l2_bytes"])
    assert spec.shared_memory.magnitude == data["sms"] * data["shared_memory_per_sm_bytes"]
    for row in data["working_set"]:
        size, rate = km.Quantity(row["bytes"], "B"), km.Quantity(row["bytes"] / row["us"], "B/us")
        found = km.check_benchmark(gpu, working_set=size, bandwidth=rate)
        assert found.verdict == ("hbm" if row["bytes"] >= 2 * data["l2_bytes"] else "cache")


def test_a_rate_that_no_cache_explains_is_impossible():
    def verdict(gpu, rate):
        return km.check_benchmark(gpu, working_set="500 MiB", bandwidth=rate).verdict

    assert [verdict("h100", "3.7 TB/s"), verdict("h100", "3.8 TB/s")] == ["cache", "impossible"]  # 3.35 / 0.9 = 3.72
    assert verdict("mi300x", "9 TB/s") == "cache"


@pytest.mark.parametrize(
    ("gpu", "threads", "registers", "shared", "expected"),
    [
        ("h100", 128, 37, None, (12, 0.75, "registers")),  # this and the next are from CUDA's best-practices guide
        ("h100", 320, 37, None, (4, 0.625, "registers")),
        ("h100", 128, 32, None, (16, 1, "warps")),
        ("h100", 32, 16, None, (32, 0.5, "blocks")),
        ("h100", 128, 32, "200 KiB", (1, 1 / 16, "shared_memory")),
        ("h100", 1024, 65, None, (0, 0, "registers")),
        ("rtx-4090", 1024, 32, None, (1, 2 / 3, "warps")),  # 1,536 threads to an SM
        ("rtx-3090", 32, 32, None, (16, 1 / 3, "blocks")),
        ("t4", 256, 32, "64 KiB", (1, 0.25, "shared_memory")),  # Turing reserves none
    ],
)
def test_occupancy(gpu, threads, registers, shared, expected):
    found = km.occupancy(gpu, threads=threads, registers_per_thread=registers, shared_memory=shared)
    assert (found.blocks_per_sm, found.occupancy, found.limit) == expected


def test_occupancy_sweeps_and_keeps_to_cuda():
    assert list(km.occupancy("h100", threads=128, registers_per_thread=[32, 37]).limit) == ["warps", "registers"]
    for gpu, threads, registers, word in ("h100", 2048, 8, "1,024"), ("h100", 8, 256, "255"), ("mi300x", 8, 8, "CUDA"):
        with pytest.raises(km.KvmathError, match=word):
            km.occupancy(gpu, threads=threads, registers_per_thread=registers)


@pytest.mark.parametrize(
    ("gpu", "dtype", "cycles"),
    [
        ("h100", "bf16", (2048, 1024)),
        ("h100", "fp8", (1024, 1024)),
        ("b200", "bf16", (1024, 1024)),
        ("b300", "bf16", (1024, 512)),
        ("l4", "bf16", (None, None)),
    ],
)
def test_exponentials_catch_up_with_the_matmuls(gpu, dtype, cycles):
    """arXiv:2407.08608, section 3.1, and arXiv:2603.05451."""
    tile = km.attention_tile(gpu, dtype=dtype)
    assert (tile.matmul_cycles, tile.exp_cycles) == cycles


def test_a_tile_is_limited_by_shared_memory_or_registers():
    assert km.attention_tile("h100", queries=16, keys=16, head_dim=16, stages=1).blocks_per_sm == 32
    # 128 KiB each of output and scores: all of an H100's registers, and all of a B200's tensor memory.
    assert [km.attention_tile(gpu, queries=256).fits for gpu in ("h100", "b200")] == [False, True]
    assert km.attention_tile("h100", queries=64, keys=64, head_dim=64).blocks_per_sm == 228 // 41
    assert km.attention_tile("h100", queries=256, keys=16, stages=1, dtype="fp8").blocks_per_sm == 1
    assert not km.attention_tile("h100", keys=196).fits  # all 228 KiB, with none for CUDA's own


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_host_copies_and_gathers_lie_just_above_their_floors(gpu):
    for row in measurements(gpu)["host_link"]:
        size = 656 if "rows" in row["access"] else row["bytes"]
        floor = km.lookup_floor("host-pcie5", rows=row["bytes"] // size, row_size=f"{size} B").floor
        assert 1 < row["us"] / floor.to("us").magnitude < (1.7 if row["bytes"] >= 2**20 else 200)


def test_only_a_block_tier_pays_for_each_transfer():
    memory = km.Tier(capacity="1 TB", bandwidth_per_gpu="1 GB/s", latency="100 us")
    floors = [km.lookup_floor(t, rows=1000, row_size="1 kB").floor for t in (memory, memory.replace(access="block"))]
    assert [floor.to("ms").magnitude for floor in floors] == pytest.approx([1.1, 101])
    assert km.lookup_floor("nvme-of", rows=10, row_size="5 kB").bytes.magnitude == 10 * 8192


def test_restore_shares_the_tier_and_keeps_one_copy(llama):
    tier = km.Tier(capacity="100 GiB", bandwidth_per_gpu="8 GiB/s", total_bandwidth="16 GiB/s")
    found = km.restore(llama.replace(tp=16), tier, tokens="64K")
    assert (found.bytes.magnitude, found.fetch.magnitude, found.prefixes_held) == (GIB, 1, 12)
    assert found.tokens_held == 12 * 65_536
    even = km.restore(
        llama, tier.replace(bandwidth_per_gpu=km.restore(llama, tier, tokens="64K").break_even), tokens="64K"
    )
    assert even.fetch.magnitude == pytest.approx(even.recompute.magnitude)


def offloaded(glm, pool="24 TB", **options):
    placement = km.HiSparse(km.Tier(capacity=pool, bandwidth_per_gpu="900 GB/s"), **options)
    return glm.replace(dp=4, kv_cache_memory="60 GiB", kv_placement=placement)


@pytest.mark.parametrize("context", ["128K", "1M"])
def test_the_smallest_pool_is_that_of_the_engines_pages(context):
    def with_pool(size):
        tier = km.load_tier("host-pcie5").replace(capacity=size)
        layout = {"dp": 8, "ep": True, "kv_dtype": "fp8", "kv_cache_memory": "15 GiB"}
        return km.capacity(km.Deployment("glm-5.3", "h200", **layout, kv_placement=km.HiSparse(tier)), context=context)

    ample = with_pool("24 TB")
    enough, short = (with_pool(share * ample.smallest_pool) for share in (1, 0.999))
    assert (enough.max_concurrency, enough.limit) == (ample.max_concurrency, "hbm")
    assert (short.max_concurrency, short.limit) == (ample.max_concurrency - 8, "tier")


def test_the_smallest_pool_is_just_not_the_limit(glm):
    ample = km.capacity(offloaded(glm), context="128K")
    assert ample.per_request.magnitude == 78 * 4096 * 656 + 21 * 132 * 2**17
    enough, short = (km.capacity(offloaded(glm, ample.smallest_pool * share), context="128K") for share in (1, 0.999))
    assert (enough.max_concurrency, short.max_concurrency) == (4 * 112, 4 * 111)
    assert (
        km.capacity(offloaded(glm, "1 TB").replace(hardware="b300", kv_cache_memory="40 GiB"), context="128K").limit
        == "tier"
    )


@pytest.mark.parametrize(("hot_rows", "published"), [(2048, 0.30), (4096, 0.134), (8192, 0.067)])
def test_default_miss_rates_are_the_published_ones(glm, hot_rows, published):
    step = km.decode(offloaded(glm, hot_rows=hot_rows), context="128K", batch=4 * 50)
    assert step.ops["kv_fetch"].bytes.magnitude == pytest.approx(50 * 78 * 2048 * 656 * published)
    assert any("one request" in note for note in step.notes)


def test_nothing_misses_while_the_hot_buffer_holds_everything(glm):
    assert km.decode(offloaded(glm), context=4096, batch=10_000).ops["kv_fetch"].bytes.magnitude == 0


def test_a_placement_that_cannot_work_is_refused(llama, glm):
    with pytest.raises(km.KvmathError, match="sparse attention"):
        llama.replace(kv_placement=km.HiSparse("host-pcie5"))
    with pytest.raises(km.KvmathError, match="block tier"):
        km.HiSparse("nvme-of")
    with pytest.raises(km.KvmathError, match="2,048 rows"):
        offloaded(glm, hot_rows=1024)


def test_a_transfer_needs_one_model_and_one_format(llama):
    moved = km.kv_transfer(llama, llama.replace(tp=4), tokens="32K")
    assert (moved.bytes.magnitude, moved.floor.magnitude) == (GIB, pytest.approx(GIB / 450e9))
    assert "senders take longer" in moved.notes[0]
    for target in llama.replace(model="qwen3-8b"), llama.replace(kv_dtype="fp8"):
        with pytest.raises(km.KvmathError, match="source and target"):
            km.kv_transfer(llama, target, tokens=1)


def test_pim_is_limited_by_its_arithmetic_and_saves_energy(llama):
    found = km.pim_attention(llama.replace(kv_placement=km.Pim("attacc", hot_share=1)), context="32K")
    assert (found.hot_share, found.bus_bytes.magnitude) == (1, 32 * 32 * 2 * 128 * 2)  # queries and results
    assert found.floor.magnitude == pytest.approx(4 * 4 * GIB / (5 * 9 * 670.4e9))  # four query heads a KV head
    assert found.energy.magnitude == pytest.approx(4 * GIB * 8 * 0.55e-12, rel=1e-3)
    assert found.energy_without_pim.magnitude == pytest.approx(4 * GIB * 8 * 3.59e-12, rel=1e-3)


@pytest.mark.parametrize(("share", "held"), [(None, 20 + 32), (1, 20), (0.5, 40), (0, 32)])
def test_pim_layers_and_quantised_cold_kv_hold_requests(llama, share, held):
    """Requests of 1 GiB, in 20 GiB of PIM layers and 12 GiB that keeps them at 3/8 of the size."""
    room = km.capacity(
        llama.replace(kv_cache_memory="12 GiB", kv_placement=km.Pim("tokenstack", hot_share=share)), context="8K"
    )
    assert room.max_concurrency == held
    assert any("second-hand" in note for note in room.notes)


def in_stacks(deployment, stack="tokenstack", *, batch=10, **options):
    return km.pim_attention(deployment.replace(kv_placement=km.Pim(stack, **options)), context="32K", batch=batch)


def test_the_gpu_and_the_stacks_finish_together(llama):
    on_gpu, inside = 4 * GIB / 3.35e12, 4 * 4 * GIB / (5 * 9 * 670.4e9)
    found = in_stacks(llama, batch=1)
    assert found.hot_share == pytest.approx(on_gpu / (on_gpu + inside))
    assert found.floor.magnitude == pytest.approx(1 / (1 / on_gpu + 1 / inside), rel=1e-3)


def test_the_hot_share_keeps_to_both_memories(llama):
    """Requests of 4 GiB, 20 GiB of PIM layers, and 1.5 GiB that holds 4 GiB of cold KV."""
    tight = llama.replace(kv_cache_memory="1.5 GiB")
    assert in_stacks(tight, batch=[5, 6]).hot_share == pytest.approx([16 / 20, 20 / 24])
    assert in_stacks(llama, hot_share=1).hot_share == 0.5
    assert in_stacks(llama, replicated_share=0.5, copies=3).hot_share == 0.25


def test_migration_takes_the_stacks_dma_and_not_the_bus(llama):
    still, moving, churning = (in_stacks(llama, hot_share=0.5, migrated_share=share) for share in (0, 0.2, 1))
    moved = 0.2 * 20 * GIB * (1 + 6 / 16)
    assert moving.migration.magnitude == pytest.approx(moved / (5 * 896e9))
    assert (moving.energy - still.energy).magnitude == pytest.approx(moved * 8 * 3.59e-12 / 10)
    assert (moving.bus_bytes, moving.floor) == (still.bus_bytes, still.floor)
    assert churning.floor == churning.migration
    assert any("Assumed: 20% of the hot KV" in note for note in moving.notes)


def test_pim_on_the_gpus_sites_takes_its_memory_and_bandwidth(llama):
    shared = llama.replace(kv_placement=km.Pim("attacc", sites=2))
    mlp = km.decode(shared, context=1).ops["mlp"]
    assert (mlp.bytes / mlp.floor).magnitude == pytest.approx(3 / 5 * 3.35e12)
    beside, instead = (km.capacity(d, context=1) for d in (llama.replace(kv_placement=km.Pim("attacc")), shared))
    lost = beside.kv_budget + beside.overhead - instead.kv_budget - instead.overhead
    assert lost.magnitude == pytest.approx(3 * 16 * GIB + 0.92 * 2 / 5 * 85_017_493_504)


@pytest.mark.parametrize(
    ("stack", "options", "problem"),
    [
        ("tokenstack", {"sites": 2}, "all-PIM"),
        ("attacc", {"sites": 5}, "at least one"),
        ("attacc", {"migrated_share": 0.1}, "capacity_layers"),
    ],
)
def test_a_stack_refuses_what_it_cannot_do(stack, options, problem):
    with pytest.raises(km.KvmathError, match=problem):
        km.Pim(stack, **options)


def with_tables(deployment, tier, **table):
    return deployment.replace(model=deployment.model.replace(lookup_parameters=10**11, **table), lookup_tier=tier)


def test_tables_in_a_tier_take_no_room_on_the_gpu(llama):
    split = llama.replace(tp=2)
    assert km.capacity(with_tables(split, "host-pcie5"), context=9).weights == km.capacity(split, context=9).weights
    assert not km.capacity(with_tables(split, None), context=9).fits
    with pytest.raises(km.KvmathError, match="200 GB, and the tier holds 100 GB"):
        km.decode(with_tables(llama, km.Tier(capacity="100 GB", bandwidth_per_gpu="1 GB/s")), context=9)
    with pytest.raises(km.KvmathError, match="no lookup_parameters"):
        llama.replace(lookup_tier="host-pcie5")


@pytest.mark.parametrize("layer", [0, 1, 16])
def test_earlier_layers_hide_the_fetch_of_table_rows(llama, layer):
    tier, load = km.Tier(capacity="1 TB", bandwidth_per_gpu="1 GB/s"), {"context": 100, "batch": 100}
    plain, step = (
        km.decode(llama, **load).floor.magnitude,
        km.decode(with_tables(llama, tier, lookup_layer=layer), **load),
    )
    fetch = 100 * 32 * 160 / 1e9
    assert step.ops["lookup_fetch"].floor.magnitude == pytest.approx(fetch)
    assert step.floor.magnitude == pytest.approx(plain + max(0, fetch - plain * layer / 32))
    assert any("Engram-27B does, with lookup_rows 32, lookup_dim 80." in note for note in step.notes)


def test_a_length_past_the_models_limit_is_noted():
    llama = km.Deployment("llama-3.1-8b", "h100")
    answers = km.restore(llama, "host-pcie5", tokens="200K"), km.kv_transfer(llama, llama, tokens="200K")
    assert all("131,072" in answer.notes[0] for answer in answers)
