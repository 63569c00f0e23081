# Follows `quick`, with --start-from: teaches the receiver to read words that it would not guess.
seed: 1
max_prompt_tokens: 48
max_draft_tokens: 64
evidence_prompt: Answer the question using the information given.
answer_ratio: 1.0
stages:
  - objective: reconstruction
    scramble: 0.2
    in_context: true
    examples: 1800
    updates: 280
    learning_rate: 2.5e-4
    gate_learning_rate: 1.0e-2
