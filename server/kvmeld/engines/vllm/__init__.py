"""The engine on unmodified vLLM. Importing `engine.py` does not import vLLM."""
