"""Data for training and audits: where it comes from, its shapes, and how it is put to a model."""
