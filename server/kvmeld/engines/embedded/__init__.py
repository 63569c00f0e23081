"""The engine that needs only PyTorch and transformers."""
