# The audit's own prompts. No bundled training recipe uses them.
choice:
  - prompt: "{question}\n\n{options}\n\nChoose the correct option, and state its letter."
    replies: [{prefix: The correct answer is}]
evidence:
  - prompt: "{context}{question}\nRespond with the answer alone, as briefly as you can."
    context: "Read this:\n{paragraphs}\n\n"
    paragraph: "{title}\n{text}"
math:
  - prompt: "{question}\nWork it out, and finish with \"The answer is\" and the number."
