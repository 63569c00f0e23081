"""Engines run jobs on language models. `interface.py` is all that a method sees of one."""
