# The prompts of Draft-KV's third stage (Wu et al., 2026, Appendix C.3).
choice:
  - sharer: "Question:\n{question}\n\nOptions:\n{options}\n\nExplain your reasoning briefly using the provided information. End with a separate line: Answer: the full text of your chosen option, not its letter."
    prompt: "Question:\n{question}\n\nOptions:\n{options}\n\nGive only the answer text. Do not give an option letter, explanation, or answer label."
evidence:
  - sharer: "Question:\n{question}\n\n{context}Explain your reasoning briefly using the provided information. End with a separate line: Answer: the short answer."
    prompt: "Question:\n{question}\n\n{context}Give only the answer text. Do not give an option letter, explanation, or answer label."
    context: "Context:\n{paragraphs}\n\n"
    paragraph: "[{title}]\n{text}"
