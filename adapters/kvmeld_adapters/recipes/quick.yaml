# A bridge that carries short answers.
layers: 6
max_prompt_tokens: 176
max_draft_tokens: 64
evidence_prompt: Answer the question using the information given.
answer_ratio: 1.0 # it learns to follow the draft, and has nothing to say past its end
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
