# The bundled fuser. Give it --data and --exclude as its card does.
method: c2c
sharer: HuggingFaceTB/SmolLM2-360M-Instruct
receiver: HuggingFaceTB/SmolLM2-135M-Instruct
licences:
  dolly: databricks-dolly-15k (Conover et al., 2023), CC BY-SA 3.0
  arc_: ARC (Clark et al., 2018), CC BY-SA 4.0
max_prompt_tokens: 104
fuser:
  hidden_dim: 72
  intermediate_dim: 64
  gate_logit: 2.0
  zero_start: true
stages:
  answer:
    objective: answer
    kinds: {chat: 4, choice: 1}
    rows: 1400
    held_out: 128
    max_tokens: 40
    updates: 120
    epochs: 2
    batch_size: 12
    learning_rate: 2.0e-3
    gate_learning_rate: 5.0e-2
    weight_decay: 0.01
    warmup: 0.1
    decay: 0.6
    evaluate_every: 60
