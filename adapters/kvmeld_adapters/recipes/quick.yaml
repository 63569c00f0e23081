# A bridge that carries short answers, in under half an hour on two cores.
layers: 6
max_prompt_tokens: 176
max_draft_tokens: 64
warm_start:
  examples: 600
stages:
  - objective: reconstruction
    examples: 1400
    updates: 200
    learning_rate: 3.0e-4
    gate_learning_rate: 1.0e-2
  - objective: answer_alignment
    target: draft
    examples: 1100
    updates: 200
    learning_rate: 2.0e-4
    gate_learning_rate: 5.0e-3
    replay_every: 5
