schema: 2
source: ['runs: SemiAnalysis InferenceX and NVIDIA, as published in aiconfigurator 0.12; NIM docs; SGLang cookbook; dstack;
    llm-d; llm-inferno; Mooncake; LMSYS; DeepSeek; Meta; Millstone; CloudRift; Spark Arena; Scicom; Google Cloud; two
    hobbyists', 'collective_latency: vLLM''s all-reduce of up to 16 KiB in a CUDA graph, as measured in aiconfigurator
    0.12', 'reuse, attention_reuse, link_efficiency: round figures from kernel timings in aiconfigurator 0.12, not fitted',
  'tokenising: a round figure from two published timings of long prompts, not fitted']
notes: ['4 runs were faster than the floor: check their units, dtypes and speculation.', '33 measured times, under no
    queue, are more than a factor of two from the fit.']
bandwidth_efficiency: 0.81
compute_efficiency: 0.944
link_efficiency: 0.65
layer_time: 54.3 us
collective_latency: 4.8 us
first_token_time: 8.17 ms
prefill_interference: 0.923
reuse: 600 FLOP/B
attention_reuse: 300 FLOP/B
expert_padding: 40.1
expert_passes: 9.08
exchange_latency: 40.7 us
overlap: 0.76
request_time: 17.1 us
launch_time: 1.1 ms
waiting_steps: 7.73
tokenising: 2 us
dequantize_compute: 1.83
cdna3_slowdown: 1.55
pcie_slowdown: 7.25
pcie_latency: 7.67
pipeline_stall: 2
expert_imbalance: 0.235
widening: 1.4
low: 0.77
high: 1.55
ttft_low: 0.53
ttft_high: 2.57
runs: 2368
longest_context: 131073
covers: [ada GPUs, blackwell GPUs, disaggregation, hopper GPUs, multi-node]
