# Cache-to-Cache's GSM8K table, less its T-C2C row.
data: openai/gsm8k:main:test
wording: c2c-evaluation
max_draft_tokens: 512
