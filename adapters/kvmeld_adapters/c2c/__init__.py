"""Cache-to-Cache: the fuser, and how two models' tokens and layers are paired."""
