"""Training adapters: one loop, and what each method gives it."""
