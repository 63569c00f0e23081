# A bridge in minutes. The task stage is left out if the data has no short answers.
max_prompt_tokens: 256
bridge:
  layers: 4
  paced: 4
  max_draft_tokens: 128
  evidence_prompt: Answer the question using the information given.
  answer_ratio: 1.0 # it follows the draft, and has nothing to say past the end of one cut short
  warm_start: {examples: 450}
stages:
  reconstruction:
    objective: reconstruction
    rows: 450
    held_out: 24
    kinds: {chat: 8, question: 1, math: 1, choice: 0.1, evidence: 0.1}
    max_tokens: 72
    scramble: 0.12
    numbers: 0.25
    in_context: 0.6
    unpaced: 0.4
    updates: 70
    epochs: 6
    batch_size: 8
  follow:
    objective: answer
    target: draft
    rows: 64
    held_out: 12
    kinds: {chat: 3, evidence: 1, question: 1, math: 0.3}
    evidence: sharer
    max_draft_tokens: 64
    unpaced: 0.15
    updates: 15
    epochs: 4
    batch_size: 8
    learning_rate: 2.0e-4
    gate_learning_rate: 5.0e-3
    replay_every: 3
  task:
    objective: task
    unpaced: 1 # or the guard would teach the paced layers to keep quiet
    rows: 280
    held_out: 40
    kinds: {choice: 8, evidence: 1}
    max_draft_tokens: 24
    max_tokens: 24
    updates: 40
    epochs: 3
    learning_rate: 1.5e-4
    gate_learning_rate: 5.0e-3
    replay_every: 5
    evaluate_every: 16
    select: {slack: 0.1}
  pacing:
    objective: pacing
    replay: [reconstruction, follow]
    updates: 30
    epochs: 2
    batch_size: 8
    learning_rate: 5.0e-4
    gate_learning_rate: 3.0e-2
