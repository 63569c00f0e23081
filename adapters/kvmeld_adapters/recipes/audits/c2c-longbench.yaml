# Cache-to-Cache's table by input length. Give LongBench-E's files with --data.
max_draft_tokens: 256
max_tokens: 2048
