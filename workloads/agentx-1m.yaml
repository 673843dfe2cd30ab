schema: 1
source:
  - "SemiAnalysis AgentX, as described in ai-dynamo/aiperf docs/tutorials/agentx-mvp.md (01a4d17452) and SemiAnalysisAI/InferenceX"
  - "pauses: SemiAnalysis, 2026-08-24. InferenceX has capped them at 300 s since August 2026, and at 10 s before"
  - "distributions: chosen to match the corpus's published statistics; the corpus itself was not read"
notes:
  - The workload matches AgentX's published statistics, but its sub-agents' pauses, groups and shared prefix are guesses.
max_context: 1000000
pause_cap: 300 s
new_tokens: {median: 1700, p90: 5390}
output_tokens: {median: 444, p90: 2440}
kept: 0.55
prefix_lost: 0.004
main:
  turns: {median: 65, p90: 323}
  first_prompt: {median: 48000, p90: 91100}
  pause: 3.84 s
  pause_p90: 60 s
sub_agents:
  turns: {median: 10, p90: 55}
  first_prompt: {median: 22000, p90: 47500}
  cached: 0.5
  pause: 1.5 s
  pause_p90: 7 s
with_sub_agents: 0.44
sub_agent_count: {median: 4, p90: 22}
at_once: 3
