# Cache-to-Cache as its paper trains it (Fu et al., 2025): one epoch.
method: c2c
data: teknium/OpenHermes-2.5
max_rows: 500000
seed: 42
max_prompt_tokens: 1024
micro_batch_tokens: 4096
stages:
  answer:
    objective: answer
    rows: 495000
    held_out: 5000
    max_tokens: 1024
    updates: 1929
    epochs: 1
    batch_size: 256
    learning_rate: 1.0e-4
    gate_learning_rate: 1.0e-4
    weight_decay: 0.01
    warmup: 0.1
    decay: 0.9
    evaluate_every: 300
