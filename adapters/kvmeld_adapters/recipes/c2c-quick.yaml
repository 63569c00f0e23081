# A small fuser in minutes. It starts by adding nothing.
method: c2c
max_prompt_tokens: 128
fuser:
  hidden_dim: 72
  intermediate_dim: 64
  gate_logit: 2.0
  zero_start: true
stages:
  answer:
    objective: answer
    rows: 1600
    held_out: 128
    max_tokens: 40
    updates: 140
    epochs: 2
    batch_size: 12
    learning_rate: 2.0e-3
    gate_learning_rate: 5.0e-2
    weight_decay: 0.01
    warmup: 0.1
    decay: 0.6
    evaluate_every: 70
