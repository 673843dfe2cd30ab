schema: 1
source:
  - "SemiAnalysis AgentX, as described in ai-dynamo/aiperf docs/tutorials/agentx-mvp.md (01a4d17452) and SemiAnalysisAI/InferenceX"
  - "pauses: SemiAnalysis, 2026-08-24. InferenceX has capped them at 300 s since August 2026, and at 10 s before"
  - "distributions: chosen to match the corpus's published statistics; the corpus itself was not read"
notes:
  - The workload matches AgentX's published statistics, but its sub-agents' pauses, groups and shared prefix are guesses.
max_context: 142000
pause_cap: 300 s
new_tokens: {median: 950, p90: 3420}
output_tokens: {median: 310, p90: 1600}
main:
  turns: {median: 25, p90: 47}
  first_prompt: {median: 45000, p90: 75100}
  pause: 3.84 s
  pause_p90: 60 s
sub_agents:
  turns: {median: 3, p90: 10}
  first_prompt: {median: 24000, p90: 51800}
  cached: 0.7
  pause: 1.5 s
  pause_p90: 7 s
with_sub_agents: 0.44
sub_agent_count: {median: 7, p90: 31}
at_once: 3
