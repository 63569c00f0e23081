# The prompts with which Draft-KV is scored (Wu et al., 2026).
choice:
  - sharer: "Accurately answer the following question:\n\n{question}\n\nChoices:\n{options}\n\nInstructions:\n- Carefully read the question and all options.\n- Think step by step and explain your reasoning briefly.\n- End with the exact form \"The correct answer is LETTER\"."
    prompt: "Accurately answer the following question:\n\n{question}\n\nChoices:\n{options}\n\nInstructions:\n- Carefully read the question and all options.\n- Select the single most correct answer.\n- Respond ONLY in the format \"The correct answer is {letters}\".\n- Do not include explanations or additional text."
    replies: [{prefix: The correct answer is}]
evidence:
  - sharer: "Question:\n{question}\n\n{context}Explain your reasoning briefly using the provided information. End with a separate line: Answer: the short answer."
    prompt: "Question:\n{question}\n\n{context}Give only the answer text. Do not give an option letter, explanation, or answer label."
    context: "Context:\n{paragraphs}\n\n"
    paragraph: "[{title}]\n{text}"
