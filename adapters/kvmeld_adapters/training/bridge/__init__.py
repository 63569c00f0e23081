"""Training a Draft-KV bridge."""
