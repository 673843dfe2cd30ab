"""Should a sparse-attention prefill be split by heads or by tokens?"""

from _worked import show

import kvmath as km

tp = km.Deployment("glm-5.3", "h200", tp=8, ep=True, kv_dtype="fp8")
pcp = tp.replace(tp=1, pcp=8)
tp_step, pcp_step = (km.prefill(layout, tokens="2K", cached="64K") for layout in (tp, pcp))
by_heads, by_tokens = tp_step.ops["attention"], pcp_step.ops["attention"]
ridge = km.ridge_point("h200")

# Queries share no rows, so a single one (a decode step) has the intensity of the chunk and a shorter derivation.
one_query = km.decode(tp, context="64K").ops["attention"].intensity
assert abs(one_query / by_heads.intensity - 1) < 1e-9


def by_hand(heads: int) -> float:
    """One query in one layer: FLOPs over the bytes of its rows, their indices, and each head's query and output."""
    return heads * 2048 * 2 * (576 + 512) / (2048 * (656 + 4) + heads * (576 + 512) * 2)


for op, heads, published in (by_heads, 8, "26 FLOP/B"), (by_tokens, 64, "191 FLOP/B"):
    assert abs(op.intensity.magnitude / by_hand(heads) - 1) < 1e-9
    assert km.matches(op.intensity, published)
    assert op.bound == "memory"
assert by_heads.flops == by_tokens.flops
assert pcp_step.floor < tp_step.floor

tp_decode, pcp_decode = (km.decode(layout, context="64K").floor for layout in (tp, pcp))
assert tp_decode < pcp_decode

show(
    question="""GLM-5.3 has 64 heads, and each query attends to 2,048 chosen rows of an FP8 latent cache. Eight H200s
        prefill 2K new tokens after 64K cached ones. Should they split the heads (TP8) or the tokens (prefill context
        parallelism, PCP8)?""",
    derivation=[
        f"One query under TP8:\n{one_query.explain()}",
        "Under PCP8 the same rows serve all 64 heads, and a GPU has an eighth of the queries. Its attention in all:",
        str(km.compare({"TP8": by_heads, "PCP8": by_tokens})),
        f"The floor of the whole step:\n{km.compare({'TP8': tp_step.floor, 'PCP8': pcp_step.floor})}",
    ],
    check=[
        f"""By hand, h heads do h x 2,048 x 2 x (576 + 512) FLOPs on 2,048 x (656 + 4) + h x (576 + 512) x 2 bytes:
        {by_hand(8):.1f} FLOP/B for h = 8 and {by_hand(64):.1f} FLOP/B for h = 64.""",
        """The vLLM blog gives about 26 and 191 FLOP/B
        (https://vllm.ai/blog/2026-10-23-glm53-part2-pcp-dcp-hisparse).""",
    ],
    breaks=[
        """Every query's rows are charged at HBM speed. Rows that neighbouring queries share can come from L2, so a
        kernel can beat these floors, and TP8 has more to gain from that.""",
        f"""PCP copies every weight but the experts: {km.capacity(pcp).weights} per GPU against
        {km.capacity(tp).weights}, and the difference comes out of the room for the cache.""",
        f"In decode PCP splits only the experts: at batch 1 its floor is {pcp_decode}, against {tp_decode} under TP8.",
    ],
    answer=f"""Split the tokens: the FLOPs per GPU are the same, but under TP8 every GPU reads every query's rows, so
        PCP8 lifts attention from {by_heads.intensity} to {by_tokens.intensity}, just under the ridge of {ridge}.
        Attention's floor falls {float(by_heads.floor / by_tokens.floor):.1f}x, and the whole step's from
        {tp_step.floor} to {pcp_step.floor}.""",
)
