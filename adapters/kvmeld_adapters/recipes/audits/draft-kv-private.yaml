# Draft-KV, Table 1: the Private protocol. The paper takes 1,000 of 2Wiki's rows; this takes all.
data:
  - hotpotqa/hotpot_qa:distractor:validation
  - framolfese/2WikiMultihopQA::validation
wording: draft-kv-evaluation
metric: exact_match
max_draft_tokens: 512
max_tokens: 128
seed: 71031
