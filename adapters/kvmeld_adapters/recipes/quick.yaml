# A wide bridge in minutes.
max_prompt_tokens: 256
micro_batch_tokens: 8192
bridge:
  wide: {}
  max_draft_tokens: 128
  evidence_prompt: Answer the question using the information given.
  warm_start: {examples: 240, gate_logit: 0.3}
stages:
  reconstruction:
    objective: reconstruction
    rows: 240
    held_out: 16
    kinds: {chat: 8, question: 1, math: 1, choice: 0.1, evidence: 0.1}
    max_tokens: 72
    scramble: 0.12
    numbers: 0.25
    in_context: 0.9
    updates: 30
    epochs: 2
    batch_size: 8
    learning_rate: 2.0e-4
    gate_learning_rate: 2.0e-2
  collaboration:
    objective: collaboration
    target: draft # too few rows to learn when a drafted choice is wrong
    rows: 600
    held_out: 32
    kinds: {evidence: 4, choice: 1.5, chat: 2, question: 1, math: 0.1}
    max_draft_tokens: 96
    max_tokens: 32
    updates: 160
    epochs: 2
    batch_size: 32
    learning_rate: 2.5e-4
    replay_every: 10
