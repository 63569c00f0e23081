# The prompt with which Cache-to-Cache is scored (Fu et al., 2025). The sharer's, which asks for
# the background sentence of the text-to-text control, is in our words.
choice:
  - prompt: "Accurately answer the following question:\n\n{question}\n\nChoices:\n{options}\n\n\nInstructions:\n- Carefully read the question and all options.\n- Select the single most correct answer.\n- Respond ONLY in the following format: \"The correct answer is A/B/C/D\".\n- Do not include any explanations, additional text, or punctuation besides the answer.\n\nThe correct answer is"
    sharer: "In one sentence, give the key background needed to answer this question. Do not answer it.\n\n{question}\n\n{options}"
    replies: [{prefix: The correct answer is}]
math:
  - prompt: "{question}\nThink step by step, and finish with \"The answer is\" and the number."
