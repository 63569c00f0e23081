"""Draft-KV: the bridge."""
