# Draft-KV, Table 1: the Public protocol. C-Eval is for non-commercial use.
data:
  - edinburgh-dawg/mmlu-redux-2.0:*:test
  - allenai/ai2_arc:ARC-Easy:test
  - allenai/ai2_arc:ARC-Challenge:test
  - allenai/openbookqa:main:test
  - ceval/ceval-exam:*:val
wording: draft-kv-evaluation
max_draft_tokens: 512
seed: 71031
