# Cache-to-Cache's main table. C-Eval is for non-commercial use.
data:
  - edinburgh-dawg/mmlu-redux-2.0:*:test
  - allenai/openbookqa:main:test
  - allenai/ai2_arc:ARC-Challenge:test
  - ceval/ceval-exam:*:val
wording: c2c-evaluation
scoring: generate
max_draft_tokens: 256
max_tokens: 64
