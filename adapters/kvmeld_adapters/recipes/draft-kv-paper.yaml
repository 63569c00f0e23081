# Draft-KV as its paper trains it (Wu et al., 2026, Appendix C.2), with the paper's prompts.
data:
  - teknium/OpenHermes-2.5
  - allenai/ai2_arc:ARC-Easy:train
  - allenai/ai2_arc:ARC-Easy:validation
  - allenai/ai2_arc:ARC-Challenge:train
  - allenai/ai2_arc:ARC-Challenge:validation
max_rows: 500000
wording: draft-kv-training
seed: 31847
micro_batch_tokens: 4096
bridge:
  layers: 4
  warm_start: null
  max_draft_tokens: 512
  instruction_system: >-
    You are a lossless communication decoder. Recover the hidden message exactly and do not add,
    remove, explain, or rewrite anything.
  instruction: Output the hidden message exactly.
overfit_check: {examples: 32, updates: 300}
stages:
  reconstruction:
    objective: reconstruction
    kinds: {chat: 1}
    rows: 32768
    held_out: 2048
    max_prompt_tokens: 896
    whole: true
    min_tokens: 16
    max_tokens: 128
    key: true
    updates: 16000
    batch_size: 64
    learning_rate: 1.0e-3
    gate_learning_rate: 1.0e-2
    warmup: 0
    decay: 0
    evaluate_every: 1000
  alignment:
    objective: answer
    kinds: {chat: 1}
    rows: 8192
    held_out: 512
    max_prompt_tokens: 768
    whole: true
    min_tokens: 16
    max_tokens: 256
    max_draft_tokens: 1024
    updates: 4000
    batch_size: 32
    learning_rate: 2.0e-4
    gate_learning_rate: 1.0e-3
    warmup: 0
    decay: 0
    replay_every: 5
    evaluate_every: 250
  task:
    objective: task
    kinds: {choice: 1, evidence: 1}
    rows: 3602
    held_out: 637
    max_tokens: 128
    updates: 5000
    batch_size: 16
    learning_rate: 1.0e-4
    gate_learning_rate: 5.0e-4
    warmup: 0
    decay: 0
    replay_every: 5
    evaluate_every: 250
    select: {}
