# The parts from which the collaboration objective words its examples. Each is drawn at random.

# Evidence beside a question. The turns are the user's and the assistant's in alternation.
evidence:
  - {turns: ["{evidence} {question}"]}
  - {turns: ["{evidence} {question}"]}
  - {turns: ["{evidence}\n{question}"]}
  - {turns: ["{evidence}\n\n{question}"]}
  - {turns: ["Context: {evidence}\n\nQuestion: {question}"]}
  - {turns: ["Passage:\n{evidence}\n\nQ: {question}"]}
  - {turns: ["{question}\n\nNotes:\n{evidence}"]}
  - {turns: ["{question} I found this: {evidence}"]}
  - {turns: ["Here is what I know. {evidence}\nSo tell me: {question}"]}
  - {turns: ["<document>{evidence}</document>\n{question}"]}
  - {turns: ["\"{evidence}\"\n\nBased on the text above: {question}"]}
  - {turns: ["{evidence}", "Noted.", "{question}"]}
  - {turns: ["Remember this: {evidence}", "OK, I will.", "{question}"]}
  - {system: "Use this if it helps.\n{evidence}", turns: ["{question}"]}
  - {system: You are a helpful assistant., turns: ["{evidence}\n\n{question}"]}

# Requests for the short answer alone.
brief:
  - Answer in a few words.
  - Give only the short answer.
  - Reply with just the answer.
  - Keep it short.
  - Be concise; no full sentence.
  - Short answer only, please.
  - Do not explain.
  - Give the exact words and nothing else.
  - Answer briefly.
  - Output only the answer.

# The start of an answer, which the caller gives, and the rest, which the receiver writes.
prefixes:
  - {prefix: "Answer:", text: " {answer}"}
  - {prefix: "A:", text: " {answer}"}
  - {prefix: The answer is, text: " {answer}."}
  - {prefix: "Short answer:", text: " {answer}"}
  - {prefix: That would be, text: " {answer}."}
  - {prefix: "Of course. It's", text: " {answer}."}
  - {prefix: I believe it is, text: " {answer}."}
  - {prefix: "In a word:", text: " {answer}."}

# Prefixes after which a whole answer follows.
openers: ["Sure!", "Certainly.", "Good question.", "Here you go:", "Happy to help.", "OK."]

# Instructions to the receiver alone, each with the short answer that obeys it.
formats:
  - {instruction: Put the answer in square brackets., text: "[{answer}]"}
  - {instruction: Put just the answer in double quotes., text: "\"{answer}\""}
  - {instruction: "Begin with \"Result:\".", text: "Result: {answer}"}
  - {instruction: Give just the answer in bold., text: "**{answer}**"}
  - {instruction: Reply as one bullet point., text: "- {answer}"}
  - {instruction: Wrap the answer in <answer> tags., text: "<answer>{answer}</answer>"}

# Instructions to the receiver alone, for longer answers. A second draft shows how to obey each.
styles:
  - Answer in one sentence.
  - Use a bulleted list.
  - Explain it to a child.
  - Reply in under twenty words.
  - Give numbered steps.
  - Answer like a pirate.
  - Be very formal.
  - Start with a greeting.

json_requests: [Reply in JSON., "Return JSON with the key \"{key}\".", Give a JSON object.]
json_keys: [answer, answer, result, value, response, name, text, output]
