# `quick` with some twenty times the data, and longer messages: for a GPU.
max_prompt_tokens: 1024
micro_batch_tokens: 8192
bridge:
  wide: {}
  max_draft_tokens: 256
  evidence_prompt: Answer the question using the information given.
  warm_start: {examples: 600, gate_logit: 0.3}
overfit_check: {updates: 40}
stages:
  reconstruction:
    objective: reconstruction
    rows: 4000
    held_out: 128
    kinds: {chat: 8, question: 1, math: 1, choice: 0.1, evidence: 0.1}
    max_tokens: 160
    scramble: 0.12
    numbers: 0.25
    in_context: 0.9
    updates: 300
    epochs: 2
    batch_size: 8
    learning_rate: 2.0e-4
    gate_learning_rate: 2.0e-2
  collaboration:
    objective: collaboration
    rows: 12000
    held_out: 400
    kinds: {evidence: 4, choice: 1.5, chat: 2, question: 1, math: 0.1}
    max_draft_tokens: 256
    max_tokens: 32
    updates: 3500
    epochs: 2
    batch_size: 32
    learning_rate: 2.5e-4
    replay_every: 10
    evaluate_every: 500
