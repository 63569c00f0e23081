# The bundled bridge. Give it --data and --exclude as its card does.
sharer: HuggingFaceTB/SmolLM2-1.7B-Instruct
receiver: HuggingFaceTB/SmolLM2-360M-Instruct
licences:
  dolly: databricks-dolly-15k (Conover et al., 2023), CC BY-SA 3.0
  gpteacher: GPTeacher (Teknium, 2023), MIT; written by GPT-4
  oasst1: OpenAssistant OASST1 (Köpf et al., 2023), Apache-2.0
  gsm8k: GSM8K (Cobbe et al., 2021), MIT
  arc_: ARC (Clark et al., 2018), CC BY-SA 4.0
  openbookqa: OpenBookQA (Mihaylov et al., 2018), no data licence stated; its code is Apache-2.0
  squad: SQuAD 1.1 (Rajpurkar et al., 2016), CC BY-SA 4.0
  hotpotqa: HotpotQA (Yang et al., 2018), CC BY-SA 4.0
max_prompt_tokens: 168
micro_batch_tokens: 8192
bridge:
  wide: {}
  max_draft_tokens: 128
  evidence_prompt: Answer the question using the information given.
  warm_start: {examples: 256, gate_logit: 0.3}
stages:
  reconstruction:
    objective: reconstruction
    rows: 500
    held_out: 24
    kinds: {chat: 12, math: 1}
    max_prompt_tokens: 56
    max_tokens: 80
    scramble: 0.12
    numbers: 0.25
    in_context: 0.9
    updates: 40
    batch_size: 8
    learning_rate: 2.0e-4
    gate_learning_rate: 2.0e-2
  collaboration:
    objective: collaboration
    target: draft # on multiple choice this receiver is at chance, so it follows the sharer
    rows: 2500
    held_out: 250
    kinds: {evidence: 13, choice: 7, chat: 7, math: 0.3}
    max_draft_tokens: 192
    max_tokens: 32
    updates: 540
    batch_size: 32
    learning_rate: 2.5e-4
    warmup: 0.03
    decay: 0.6
    replay_every: 10
