# Follows `sharpen`, with --start-from: short messages that are dense in numbers.
seed: 2
max_prompt_tokens: 42
max_draft_tokens: 64
evidence_prompt: Answer the question using the information given.
answer_ratio: 1.0
stages:
  - objective: reconstruction
    scramble: 0.3
    numbers: 0.6
    max_tokens: 28
    in_context: true
    examples: 1344
    updates: 180
    learning_rate: 1.5e-4
    gate_learning_rate: 5.0e-3
