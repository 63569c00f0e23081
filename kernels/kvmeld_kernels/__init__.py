"""The attention hook for transformers, and the kernels that run inside it."""
