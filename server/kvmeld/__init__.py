"""Two frozen language models that answer together by passing KV states."""
