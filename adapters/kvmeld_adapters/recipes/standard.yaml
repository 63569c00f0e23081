# `quick` with some twenty times the data, and longer messages: for a GPU.
max_prompt_tokens: 1024
micro_batch_tokens: 4096
bridge:
  layers: 6
  paced: 4
  max_draft_tokens: 512
  evidence_prompt: Answer the question using the information given.
  answer_ratio: 1.0
  warm_start: {examples: 2000}
overfit_check: {updates: 40}
stages:
  reconstruction:
    objective: reconstruction
    rows: 8000
    held_out: 256
    kinds: {chat: 8, question: 1, math: 1, choice: 0.1, evidence: 0.1}
    max_tokens: 160
    scramble: 0.12
    numbers: 0.25
    in_context: 0.8
    unpaced: 0.4
    updates: 1500
    epochs: 6
    evaluate_every: 250
  follow:
    objective: answer
    target: draft
    rows: 1500
    held_out: 128
    kinds: {chat: 3, evidence: 1, question: 1, math: 0.3}
    evidence: sharer
    max_draft_tokens: 256
    unpaced: 0.15
    updates: 300
    epochs: 4
    learning_rate: 2.0e-4
    gate_learning_rate: 5.0e-3
    replay_every: 3
  task:
    objective: task
    unpaced: 1 # or the guard would teach the paced layers to keep quiet
    rows: 8000
    held_out: 600
    kinds: {choice: 3, evidence: 1}
    max_draft_tokens: 64
    max_tokens: 32
    updates: 1200
    epochs: 3
    learning_rate: 1.5e-4
    gate_learning_rate: 5.0e-3
    replay_every: 5
    replay: [reconstruction, follow]
    evaluate_every: 120
    select: {slack: 0.05}
  pacing:
    objective: pacing
    replay: [reconstruction, follow]
    updates: 400
    epochs: 2
    batch_size: 8
    learning_rate: 5.0e-4
    gate_learning_rate: 3.0e-2
