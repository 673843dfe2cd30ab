"""How many bytes does a mixture of experts read as the batch grows?"""

import random
import statistics

from _worked import show

import kvmath as km

EXPERTS, ACTIVE, BATCH = 128, 8, 32
qwen = km.Deployment("qwen3-30b-a3b", "h200")


def experts(batch: int) -> km.Op:
    return km.decode(qwen, context=128, batch=batch).ops["experts"]


# By hand: an expert is three matrices in each layer, and the router is one.
one_expert = km.Quantity(48 * 3 * 2048 * 768 * 2, "B")
routers = km.Quantity(48 * 2048 * EXPERTS * 2, "B")
everything = EXPERTS * one_expert + routers
assert experts(1).bytes == ACTIVE * one_expert + routers

dice = random.Random(0)
trials = [len({e for _ in range(BATCH) for e in dice.sample(range(EXPERTS), ACTIVE)}) for _ in range(1000)]
touched = statistics.mean(trials)
simulated = touched * one_expert + routers
assert abs(experts(BATCH).bytes / simulated - 1) < 0.005

nearly_all = km.solve(lambda batch: experts(batch).bytes, 0.9 * everything) + 1
knee = km.solve(lambda batch: experts(batch).intensity, km.ridge_point("h200")) + 1
dense_knee = km.solve(lambda m: km.matmul("h200", m=m, n=8192, k=8192).intensity, km.ridge_point("h200")) + 1
assert experts(nearly_all).bound == "memory"
assert knee > dense_knee

show(
    question="""Qwen3-30B-A3B sends each token to 8 of 128 experts in each of 48 layers; an expert is three BF16
        matrices of 2,048 x 768. On one H200, how many bytes of experts and routers does a decode step read at
        batch 1, and at batch 32?""",
    derivation=[
        f"At batch {BATCH}, where `weights` are the routers':\n{experts(BATCH).bytes.explain()}",
        f"In bytes, for any batch: {experts(BATCH).bytes.formula('batch')}",
        str(km.compare({f"batch {batch}": experts(batch) for batch in (1, 8, BATCH, 512)})),
    ],
    check=[
        f"""By hand, one token reads 48 x 8 x 3 x 2,048 x 768 x 2 B = {ACTIVE * one_expert} of experts, and {routers} of
        routers.""",
        f"""Routing {BATCH} tokens at random, {len(trials):,} times over, touches {touched:.1f} experts a layer on
        average, which makes {simulated}.""",
    ],
    breaks=[
        f"""Routing is taken to be uniform. Skewed routing reads less and can beat these floors: if all {BATCH} tokens
        chose alike, the step would read {experts(1).bytes}.""",
        f"""Bytes stop setting the floor once the experts turn compute-bound, but each sees only a share of the tokens.
        That takes a batch of {knee:,}, against {dense_knee} for a dense 8,192 x 8,192 matrix.""",
        "Under expert parallelism a step waits for the busiest GPU, so there skew can cost time as well as save it.",
    ],
    answer=f"""One token reads {experts(1).bytes}, but {BATCH} tokens choose different experts and are expected to read
        {experts(BATCH).bytes} of the {everything} there is. Active parameters set the bytes only at batch 1: from
        batch {nearly_all} a step reads over nine tenths of the experts.""",
)
