# Many ways to put each kind of row. A row gets one, by the seed.
choice:
  - prompt: "{question}\n{options}"
    replies: &letter
      - &lead {after_lead: true, text: "{letter}", ends: false}
      - &cued {prefix: The correct answer is, text: " {letter}", ends: false}
  - prompt: "Question: {question}\n{options}\nAnswer:"
    replies: &spelled
      - {prefix: "Answer:", text: " {letter}. {answer}"}
      - *cued
  - prompt: "{question}\n\n{options}\n\nAnswer with the letter."
    replies: &plain
      - *lead
      - {prefix: The answer is, text: " {letter}", ends: false}
  - prompt: "Pick the best option.\n\n{question}\n{options}"
    option: "({letter}) {text}"
    replies: [*cued]
  - prompt: "{question}\n{options}\nWhich is correct?"
    option: "{letter}) {text}"
    replies: [{prefix: The correct answer is, text: " {letter}) {answer}."}, *lead]
  - prompt: "{question}\n\nChoices:\n{options}\n\nReply in the form \"The correct answer is {letters}\"."
    replies: *letter
  - prompt: "Answer this multiple-choice question.\n{question}\nOptions:\n{options}"
    option: "{letter}: {text}"
    replies: *plain
  - prompt: "{question}\n{options}\nGive your choice, then say why."
    replies: [*cued]
  - prompt: "{question}\n{options}\nReply with one letter only."
    system: You are taking a test.
    replies: *spelled
  - prompt: "Accurately answer the following question:\n\n{question}\n\nChoices:\n{options}\n\nInstructions:\n- Carefully read the question and all options.\n- Select the single most correct answer.\n- Respond ONLY in the format \"The correct answer is {letters}\".\n- Do not include explanations or additional text."
    replies: [*cued] # the prompt is from Draft-KV (Wu et al., 2026)
  - prompt: "{question}\n\n{options}\n\nThink step by step, and end with \"The correct answer is LETTER\"."
    replies: [*cued]
evidence:
  - replies: &short
      - {prefix: "Answer:", text: " {answer}"}
  - prompt: "{context}Question: {question}\nAnswer in a few words."
    context: "Context: {paragraphs}\n\n"
    replies: *short
  - prompt: "{context}{question} Give only the short answer."
    paragraph: "{title}: {text}"
    replies: *short
  - prompt: "{question}\n\n{context}Reply with just the answer."
    context: "Notes:\n{paragraphs}\n\n"
    replies: [{prefix: The answer is, text: " {answer}."}]
math:
  - replies: &worked
      - text: "{solution}\nThe answer is {answer}."
  - prompt: "{question}\nThink step by step."
    replies: *worked
