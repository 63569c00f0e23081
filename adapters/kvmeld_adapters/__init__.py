"""Fusers and bridges: their functions, their files and their training."""
