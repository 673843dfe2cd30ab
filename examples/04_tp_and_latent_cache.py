"""Why does tensor parallelism buy no room for a latent cache?"""

from _worked import show

import kvmath as km

CONTEXT = 128 * 1024


def shard(model: str, tp: int) -> km.Quantity:
    return km.kv_shard(km.Deployment(model, "h200", tp=tp), context=CONTEXT).total


def by_tp(model: str) -> km.Comparison:
    return km.compare({f"TP{tp}": shard(model, tp) for tp in (1, 2, 4, 8)})


tp8 = km.Deployment("deepseek-v3", "h200", tp=8)
copied, dealt = (km.capacity(layout, context=CONTEXT) for layout in (tp8, tp8.replace(dcp=8)))
latent, grouped = shard("deepseek-v3", 8), shard("llama-3.1-70b", 8)

# By hand: one row a token in each layer, whatever the number of heads.
by_hand = km.Quantity(61 * (512 + 64) * 2 * CONTEXT, "B")
llama_by_hand = km.Quantity(80 * 2 * 128 * 2 * CONTEXT, "B")
assert latent == shard("deepseek-v3", 1) == by_hand
assert grouped == llama_by_hand
assert grouped < latent < shard("llama-3.1-70b", 1)
assert dealt.per_request * 8 == latent

tp16 = km.capacity(tp8.replace(tp=16), context=CONTEXT)
dp8 = km.capacity(tp8.replace(tp=1, dp=8, ep=True), context=CONTEXT)
assert tp16.per_request == latent

show(
    question="""DeepSeek-V3 caches one latent row of 512 + 64 BF16 values a token in each of 61 layers. Under tensor
        parallelism over 8 H200s (TP8), how much of a 128K-token request does each GPU hold, and why?""",
    derivation=[
        latent.explain(),
        f"TP appears nowhere in that, so each GPU's part stays the same:\n{by_tp('deepseek-v3')}",
        f"Llama 3.1 70B is a grouped-query model, whose 8 KV heads can be shared out:\n{by_tp('llama-3.1-70b')}",
    ],
    check=[
        f"By hand, the whole cache is 61 x (512 + 64) x 2 B x {CONTEXT:,} = {by_hand}, just what each GPU holds.",
        f"""One KV head of Llama is 80 x 2 x 128 x 2 B x {CONTEXT:,} = {llama_by_hand}. So the latent cache is the
        smaller on one GPU, and the larger per GPU under TP8.""",
    ],
    breaks=[
        f"""TP does split the weights, and that frees memory. TP16 leaves about {tp16.kv_budget} per GPU for the cache
        against {copied.kv_budget}, so it holds {tp16.max_concurrency} requests, each still {tp16.per_request} per
        GPU.""",
        f"""Data-parallel attention also avoids the copies, and holds {dp8.max_concurrency} requests on these 8 GPUs.
        But each request must fit on one GPU, beside a full copy of the attention weights.""",
        f"The counts of requests rest on an estimate of the engine's overhead, {copied.overhead} per GPU under TP8.",
    ],
    answer=f"""TP splits heads and every head reads the same latent row, so each GPU holds all {latent} and the node
        has room for {copied.max_concurrency} requests. Decode context parallelism (DCP8) deals out the tokens instead,
        which takes {dealt.per_request} per GPU and makes room for {dealt.max_concurrency}.""",
)
