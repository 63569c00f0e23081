# The bundled bridge. Give it --data and --exclude as its card does.
sharer: HuggingFaceTB/SmolLM2-1.7B-Instruct
receiver: HuggingFaceTB/SmolLM2-135M-Instruct
licences:
  dolly: databricks-dolly-15k (Conover et al., 2023), CC BY-SA 3.0
  gpteacher: GPTeacher (Teknium, 2023), MIT; written by GPT-4
  oasst1: OpenAssistant OASST1 (Köpf et al., 2023), Apache-2.0
  gsm8k: GSM8K (Cobbe et al., 2021), MIT
  arc_: ARC (Clark et al., 2018), CC BY-SA 4.0
  openbookqa: OpenBookQA (Mihaylov et al., 2018), no data licence stated; its code is Apache-2.0
  squad: SQuAD 1.1 (Rajpurkar et al., 2016), CC BY-SA 4.0
  hotpotqa: HotpotQA (Yang et al., 2018), CC BY-SA 4.0
max_prompt_tokens: 240
bridge:
  layers: 4
  paced: 4
  max_draft_tokens: 512
  evidence_prompt: Answer the question using the information given.
  answer_ratio: 1.0 # it follows the draft, and has nothing to say past the end of one cut short
stages:
  reconstruction:
    objective: reconstruction
    rows: 1200
    kinds: {chat: 12, math: 1}
    max_prompt_tokens: 72
    max_tokens: 128
    scramble: 0.15
    numbers: 0.25
    in_context: 0.9
    unpaced: 0.35
    updates: 260
    batch_size: 10
  follow:
    objective: answer
    target: draft
    rows: 300
    held_out: 32
    kinds: {chat: 5, evidence: 2, math: 0.3}
    evidence: sharer
    max_draft_tokens: 160
    unpaced: 0.15
    updates: 90
    batch_size: 8
    learning_rate: 2.0e-4
    gate_learning_rate: 5.0e-3
    replay_every: 3
  task:
    objective: task
    rows: 1700
    held_out: 200
    kinds: {choice: 4, evidence: 1}
    max_draft_tokens: 32
    max_tokens: 24
    updates: 300
    learning_rate: 1.5e-4
    gate_learning_rate: 5.0e-3
    replay_every: 5
    replay: [reconstruction, follow]
    evaluate_every: 120
    select: {slack: 0.05}
  pacing:
    objective: pacing
    replay: [reconstruction, follow]
    updates: 100
    batch_size: 8
    learning_rate: 5.0e-4
    gate_learning_rate: 3.0e-2
