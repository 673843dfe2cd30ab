"""How fast can one user's tokens possibly come?"""

from _worked import show

import kvmath as km

llama = km.Deployment("llama-3.1-8b", "h100")
step = km.decode(llama, context=128)
read = step.bytes.to("GB")
rate = km.token_rate(km.bandwidth_floor(read, llama.hardware))
ridge = km.ridge_point(llama.hardware)
matters = km.sensitivity(lambda server: km.decode(server, context=128).floor, llama)
assert (matters["bandwidth"], matters["peak_flops"]) == (-1, 0)

# By hand: every parameter but the input embedding table, which is looked up.
by_hand = km.Quantity((8.03e9 - 128_256 * 4096) * 2 / 3.35e12, "s")
assert abs(step.floor / by_hand - 1) < 0.005

# benchmarks/gpu/h100.json, "steps": decode at batch 1 and context 128.
measured, measured_1b = km.Quantity(5767.968e-6, "s"), km.Quantity(1240.544e-6, "s")
reached = float(step.floor / measured)
reached_1b = float(km.decode(km.Deployment("llama-3.2-1b", "h100"), context=128).floor / measured_1b)
assert 0.7 < reached < 1
assert reached_1b < reached

long = km.decode(llama, context="128K")
served = km.estimate(llama, input_tokens=64, output_tokens=128)  # a mean context of 128

show(
    question="""Llama 3.1 8B (8.03 billion parameters, BF16) runs on one H100 at 3.35 TB/s. One user is 128 tokens
        into a conversation. What is the least time a token can take?""",
    derivation=[
        str(step.ops),
        f"In all {step.bytes}, which is {read}:\n{rate.explain(detail='brief')}",
    ],
    check=[
        f"""By hand, leaving out the input embedding table, of which a step looks up one row:
        (8.03e9 - 128,256 x 4,096) x 2 B / 3.35 TB/s = {by_hand}.""",
        f"""With 10% more or less of each of the GPU's figures, the floor has an elasticity of
        {matters["bandwidth"]:.0f} in bandwidth and {matters["peak_flops"]:.0f} in peak FLOP/s, as that sum says.""",
        f"""A bare forward step of this shape measures {measured} (benchmarks/gpu/h100.json). That is above the floor,
        as it must be, and uses {reached:.0%} of the datasheet bandwidth.""",
    ],
    breaks=[
        f"""A floor is not a forecast. The calibrated estimate for a server is {served.tpot} a token, in a range of
        {served.tpot_range[0]} to {served.tpot_range[1]}.""",
        f"""Small kernels do not fill the bus: in the same benchmark, Llama 3.2 1B uses only {reached_1b:.0%} of the
        bandwidth.""",
        f"""The cache is read at every step too. At 128K tokens attention reads {long.ops["attention"].bytes}, and the
        floor rises to {long.floor}.""",
    ],
    answer=f"""Each step reads {read} from HBM, so the floor is {step.floor} a token, or at most {rate}. More
        arithmetic would not lower it: the step does {step.intensity}, and the H100 is memory-bound up to {ridge}.""",
)
