"""Finding, reading and writing adapters."""
