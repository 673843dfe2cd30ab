"""GLM-5.3 on two H200 nodes, one for prefill and one for decode, followed from the prompt to the last token."""

import functools

from _report import Report, ratio

import kvmath as km

DP8 = km.Deployment("glm-5.3", "h200", dp=8, ep=True, kv_dtype="fp8", draft_tokens=3)
TP8 = DP8.replace(dp=1, tp=8)
PCP8 = DP8.replace(dp=1, pcp=8)
PCP8_DCP8 = PCP8.replace(dcp=8)
LAYOUTS = {"DP8": DP8, "TP8": TP8, "PCP8": PCP8, "PCP8 x DCP8": PCP8_DCP8}
ROOM = km.Quantity("15 GiB")  # for KV on each GPU, according to the post

TOKEN_BYTES_BY_HAND = 78 * 656 + 21 * 132 + (656 + 132)  # latent rows, indexer keys, the MTP layer


def with_hisparse(pool_per_rank: str) -> km.Deployment:
    pool = km.load_tier("host-pcie5").replace(capacity=DP8.dp * km.Quantity(pool_per_rank))
    return DP8.replace(kv_placement=km.HiSparse(pool))


PCP, HISPARSE, OFFLOAD = "PCP8 x DCP8", "HiSparse", "offload"
# The post's Figure 5, read from the coordinates in its SVG. For each workload, prefill and decode, and each number of
# sessions: the speed that nine in ten requests beat (token/s), and the throughput (token/s a GPU, cached input too).
FIGURE_5 = {
    ("142k", PCP, HISPARSE): {8: (47.9, 1370), 16: (44.8, 2609), 32: (38.5, 4475), 64: (29.6, 8340)},
    ("142k", PCP, OFFLOAD): {8: (49.7, 1389), 16: (45.0, 2655), 32: (26.9, 4222), 64: (2.0, 4474)},
    ("142k", "DP8", HISPARSE): {8: (28.2, 1289), 16: (20.9, 2506), 32: (12.4, 4033), 64: (1.3, 3481)},
    ("142k", "DP8", OFFLOAD): {8: (29.1, 1336), 16: (20.1, 2526), 32: (8.3, 3722), 64: (1.1, 3089)},
    ("1m", PCP, HISPARSE): {8: (47.0, 2170), 16: (36.6, 4222), 32: (26.3, 8220)},
}
NEAR = 0.3  # the share within which an estimate counts as near


@functools.cache
def played(
    workload: str,
    prefill: str,
    decode: str,
    sessions: int,
    router: str = "prefix-aware",
    decode_room: str | None = None,
) -> km.Replay:
    """An hour of one of the post's set-ups."""
    decoder = (with_hisparse("48 GiB") if decode == HISPARSE else DP8).replace(kv_cache_memory=decode_room)
    return km.replay(
        km.Disaggregated(LAYOUTS[prefill], decoder),
        km.load_sessions(f"agentx-{workload}", count=sessions),
        router=router,
        tier=km.load_tier("host-pcie5").replace(capacity="512 GiB"),
        acceptance_length=2.99,
    )


def point(run: km.Replay) -> tuple[float, float]:
    """As in Figure 5."""
    return run.user_speed_at(10).magnitude, run.total_throughput.magnitude / 16


def cache(report: Report) -> None:
    report.section("One request of 2^20 tokens")
    per_token = km.kv_bytes_per_token("glm-5.3", kv_dtype="fp8", mtp=True)
    report.worked("FP8 KV a token, with the MTP layer", per_token, "B/token", by_hand=TOKEN_BYTES_BY_HAND)
    whole = km.kv_cache("glm-5.3", context="1M", kv_dtype="fp8", mtp=True)
    report.derived("KV of a 1M-token request", "53.4 GiB", whole.total)
    for name, printed in ("DP8", "53.4 GiB"), ("TP8", "53.4 GiB"), ("PCP8", "53.4 GiB"), ("PCP8 x DCP8", "6.7 GiB"):
        report.derived(f"KV per GPU, {name}", printed, km.kv_shard(LAYOUTS[name], context="1M").total)
    report.say("All 64 heads share one latent row, so TP has nothing to divide. Of these, only DCP splits the cache.")


def room(report: Report) -> None:
    report.section("Where it fits")

    def before_overhead(layout: km.Deployment) -> km.Quantity:
        return layout.gpu_memory_utilization * layout.hardware.memory - km.capacity(layout).weights

    def holders(budget: km.Quantity | None) -> str:
        sized = {name: layout.replace(kv_cache_memory=budget) for name, layout in LAYOUTS.items()}
        return ", ".join(name for name, layout in sized.items() if km.capacity(layout, context="1M").fits) or "none"

    report.table(
        ["per GPU", "weights", "free at 0.92", "overhead (estimate)", "KV budget (estimate)", "1M tokens need"],
        [
            (
                name,
                fit.weights,
                before_overhead(layout),
                fit.overhead,
                fit.kv_budget,
                km.kv_shard(layout, context="1M").total,
            )
            for name, layout in LAYOUTS.items()
            for fit in [km.capacity(layout, context=142_000)]
        ],
    )
    report.say("The overhead is that of a server that takes the post's shorter contexts, of 142,000 tokens.")
    free = before_overhead(PCP8_DCP8)
    report.input(
        "Room for KV on a GPU",
        "about 15 GiB",
        f"at most {free}",
        consistent=free >= ROOM,
        note="A budget from scratch subtracts an estimate of overhead, so it does not reproduce this figure.",
    )
    dp8 = km.capacity(DP8, context=142_000)
    report.claim("DP8 serves a 142,000-token context", "yes", dp8.verdict, note=dp8.notes[0])
    report.claim("Holds a 1M prefill, given 15 GiB", "PCP8 x DCP8", holders(ROOM))
    report.claim("Holds a 1M prefill, on the estimated budget", "PCP8 x DCP8", holders(None))


def attention(report: Report) -> None:
    report.section("Splitting the prompt by token instead of by head")
    for name, printed in ("TP8", "26 FLOP/B"), ("PCP8", "191 FLOP/B"):
        sparse_mla = km.prefill(LAYOUTS[name], tokens="2K", cached="64K").ops["attention"]
        report.derived(f"Sparse MLA intensity, {name}", f"about {printed}", sparse_mla.intensity, read_as=printed)
    report.derived("H200 ridge, BF16", "206 FLOP/B", km.ridge_point("h200"))
    for name, thousands in ("TP8", 32), ("PCP8", 256):
        tokens = km.crossover(LAYOUTS[name].replace(draft_tokens=0), "indexer", "attention")
        label = f"Indexer overtakes sparse MLA, {name}"
        report.derived(label, f"about {thousands}K", tokens, read_as=str(thousands * 1024), within=0.05)
    split = km.pcp_imbalance(pcp=8, tokens="64K")
    report.say(
        "The crossovers count FLOPs on the busiest GPU, without the MTP layer. PCP pairs early chunks with late ones: "
        f"the busiest rank then has {split.paired:.1f}x the mean causal work, against {split.naive:.1f}x unpaired."
    )


def prefill(report: Report) -> None:
    report.section("The prefill node")
    rows = []
    for prompts, tokens, cached in (1, "2K", "64K"), (1, "32K", "0"), (1, "128K", "0"), (8, "32K", "0"):
        dp, cp = (km.prefill(d, tokens=tokens, cached=cached, batch=prompts).floor for d in (DP8, PCP8_DCP8))
        rows.append((prompts, tokens, cached, dp, cp, f"{ratio(dp, cp):.1f}x"))
    report.table(["prompts", "new tokens", "cached", "DP8 floor", "PCP8 x DCP8 floor", "ratio"], rows)
    dp, cp = (km.capacity(d.replace(kv_cache_memory=ROOM)).max_context for d in (DP8, PCP8_DCP8))
    report.say(
        "DP leaves all of a prompt but its experts to one GPU, so PCP shortens the wait for it; with a prompt for "
        f"every rank, DP catches up. In 15 GiB the longest prompt is {dp:,} tokens under DP8 and {cp:,} with DCP8."
    )


def price_of_dcp(report: Report) -> None:
    report.section("What DCP costs")
    rows = []
    for thousands, share in (64, 0.06), (248, 0.15):
        plain, sharded = (km.prefill(d, tokens="2K", cached=thousands * 1024) for d in (PCP8, PCP8_DCP8))
        gather = sharded.ops["communication"].floor - plain.ops["communication"].floor
        by_hand = 7 / 8 * TOKEN_BYTES_BY_HAND * thousands * 1024 / 450e9 * 1e3
        report.input(f"DCP8 adds to a 2K chunk, {thousands}K cached", f"{share:.0%}")
        report.worked(f"Floor of the KV all-gather, {thousands}K cached", gather, "ms", by_hand=by_hand)
        rows.append((f"{thousands}K", gather, plain.floor, gather / share))
    report.say(
        "The post gives no step times. If the gather runs at the link's peak, the step without DCP lies between:"
    )
    report.table(["cached", "gather", "shortest step (its floor)", "longest step (none of the gather hidden)"], rows)
    report.say(
        "A shorter step needs more of the gather to hide behind compute, and a gather below the peak allows a longer "
        "one. The post lists overlap as future work, so expect the last column or more."
    )

    def sent_in_decode(context: str) -> km.Quantity:
        plain, sharded = (km.decode(d, context=context).ops["communication"] for d in (TP8, TP8.replace(dcp=8)))
        return sharded.bytes - plain.bytes

    report.say(
        "In decode the cache stays put: queries go to the shards and the outputs merge by log-sum-exp. Under TP8 x "
        f"DCP8 that is {sent_in_decode('64K')} per GPU for a request at 64K, and {sent_in_decode('248K')} at 248K."
    )


def decode(report: Report) -> None:
    report.section("Across the network, and the decode node")
    plain, offloaded = (d.replace(kv_cache_memory=ROOM) for d in (DP8, with_hisparse("48 GiB")))
    rows = []
    for context in "32K", "64K", "142k", "512K", "1M":
        transfer = km.kv_transfer(PCP8_DCP8, DP8, tokens=context)
        without, with_pool = (km.capacity(d, context=context) for d in (plain, offloaded))
        rows.append(
            (
                context,
                transfer.bytes,
                transfer.floor,
                without.max_concurrency,
                with_pool.max_concurrency,
                with_pool.limit,
            )
        )
    report.table(["context", "KV to move", "transfer floor", "requests, HBM only", "with HiSparse", "limited by"], rows)
    report.say(
        f"One decode GPU receives the whole request, at an assumed {DP8.hardware.network_bandwidth}. Requests are "
        "counted over the eight ranks, each with 15 GiB of HBM and the post's 48 GiB host pool."
    )
    note = "With a 64 GiB pool, which is all of a rank's host memory. The post's 48 GiB pool falls just short."
    for name, budget in ("given 15 GiB", ROOM), ("on the estimated budget", None):
        options = {"HBM": DP8, "HiSparse": with_hisparse("64 GiB")}
        fitting = [
            key for key, d in options.items() if km.capacity(d.replace(kv_cache_memory=budget), context="1M").fits
        ]
        report.claim(f"Holds a 1M decode, {name}", "HiSparse", ", ".join(fitting) or "none", note=note)

    report.section("An open point: the host pool")
    pool = km.capacity(offloaded, context="1M")
    report.input("Host pool of a decode rank", "48 GiB")
    report.worked("Latent KV of 2^20 tokens", pool.tier_per_request, "GiB", by_hand=79 * 656 * 2**20 / 2**30)
    report.worked("Longest request in a 48 GiB pool", pool.max_context, by_hand=48 * 2**30 // (79 * 656))
    report.say(
        "By this count the pool is a little too small for 2^20 tokens, and the post does not say what closes the gap."
    )


def sessions(report: Report) -> None:
    report.section("The post's set-ups under agent sessions")
    report.say(
        "The post gives the layouts, the FP8 cache, three drafts with an acceptance length of 2.99, 512 GiB of offload "
        "for prefill, 48 GiB of HiSparse pool a rank, llm-d's router, and an hour for each point."
    )
    report.say(
        "We assume the rest: kvmath's model of AgentX's sessions, with pauses capped at 300 s; the router's default "
        "scores; decode ranks taken in turn; and kvmath's own estimate of each pool, with the largest batch that "
        "leaves room for the longest context. Nothing is fitted to the post, but its points were in view."
    )
    rows, near = [], 0
    for setup, measured in FIGURE_5.items():
        for count, theirs in measured.items():
            ours = point(run := played(*setup, count))
            near += (within := all(abs(a / b - 1) <= NEAR for a, b in zip(ours, theirs, strict=True)))
            cells = theirs[0], f"{ours[0]:.1f}", theirs[1], round(ours[1]), f"{run.ttft_at(50).magnitude:.1f} s"
            rows.append((setup[0].upper(), *setup[1:], count, *cells, "yes" if within else "no"))
    speeds, rates = ("p90 token/s", "ours"), ("token/s a GPU", "ours")
    report.table(["context", "prefill", "decode", "sessions", *speeds, *rates, "our p50 TTFT", "both near"], rows)
    report.say(
        f"Ours are estimates, from one seed. {near} of the {len(rows)} points are within {NEAR:.0%} on both axes."
    )

    def speed(prefill: str, decode: str, count: int) -> float:
        return point(played("142k", prefill, decode, count))[0]

    best = played("142k", PCP, HISPARSE, 64)
    report.estimated("Throughput a GPU at 64 sessions", "8,340 token/s", best.total_throughput / 16, within=NEAR)
    report.estimated("Per-user speed at 64 sessions", "29.6 token/s", best.user_speed_at(10), within=NEAR)
    ttft = played("142k", PCP, HISPARSE, 32).ttft_at(50)
    report.estimated("Median TTFT, PCP8 x DCP8", "0.8-0.9 s", ttft, read_as="0.85 s", within=NEAR)
    leads = [speed(PCP, HISPARSE, count) / speed("DP8", HISPARSE, count) for count in (8, 16, 32)]
    report.claim("Faster for a user, up to 32 sessions", PCP, PCP if min(leads) > 1.05 else "neither")
    gap = abs(speed(PCP, HISPARSE, 8) / speed(PCP, OFFLOAD, 8) - 1)
    report.claim("The decoder matters, at 8 sessions", "little", "little" if gap < 0.05 else "much")
    report.quoted("Per-user speed against DP8 prefill", "1.7-3.2x")
    report.quoted("Median TTFT, DP8", "1.5-5.2 s")
    report.say(
        f"PCP leads because under DP8 one GPU attends over a whole prompt while the other ranks wait. Our lead is "
        f"{min(leads):.1f} to {max(leads):.1f}x, less than the post's: its DP8 prefill was slower than ours. "
        "Our offload decode fills up sooner than the post's, so its pool was probably a little larger than we estimate."
    )


def collapse(report: Report) -> None:
    report.section("The collapse at 64 sessions")
    report.quoted("Per-user speed of the other three set-ups", "1-2 token/s")
    fallen = [point(played("142k", prefill, OFFLOAD, 64))[0] < 5 for prefill in (PCP, "DP8")]
    report.claim("Offload decode falls below 5 token/s", "both", "both" if all(fallen) else "not both")
    trials = {
        "PCP8 x DCP8, offload decode": (PCP, OFFLOAD, 64),
        "  with 15 GiB of KV on each decode GPU": (PCP, OFFLOAD, 64, "prefix-aware", "15 GiB"),
        "DP8, HiSparse decode": ("DP8", HISPARSE, 64),
        "  with a router that ignores prefixes": ("DP8", HISPARSE, 64, "least-loaded"),
    }
    rows = []
    for name, setup in trials.items():
        run = played("142k", *setup)
        speed, rate = point(run)
        rows.append((name, f"{speed:.1f}", round(rate), round(run.running), f"{run.hit_rate:.0%}", run.ttft))
    report.table(["set-up", "p90 token/s", "token/s a GPU", "decoding", "hits", "mean TTFT"], rows)
    report.say(
        "Two of the three collapses follow from the decode pool. vLLM's scheduler admits a request only when its whole "
        "prompt fits, and all behind it wait; offloading keeps finished prefixes, and makes no room for running ones. "
        "NIXL copies the KV only after that admission, and prefill holds the blocks until then, so the queue backs up "
        "into prefill. HiSparse lifts the limit. How far speed falls depends on the pool, which the post does not log."
    )
    report.say(
        "The third, DP8 prefill with HiSparse decode, does not follow. Each DP rank offloads to its own store, so a "
        "turn that the router sends elsewhere recomputes its context, and all eight ranks wait for it. Losing "
        "most prefixes gives about the post's point. But our model of its router keeps most of them, and the post "
        "gives no hit rate, so that cause is possible and not shown."
    )


def reproduce() -> Report:
    report = Report(
        "vLLM, GLM-5.3 part 2",
        "GLM-5.3 Optimizations, Part 2: PCP, DCP, and Hybrid HiSparse on 16 H200s",
        "https://vllm.ai/blog/2026-10-23-glm53-part2-pcp-dcp-hisparse",
    )
    for part in cache, room, attention, prefill, price_of_dcp, decode, sessions, collapse:
        part(report)
    return report


if __name__ == "__main__":
    reproduce().finish()
