"""The files of an adapter's folder."""

CONFIG, WEIGHTS, CARD = "adapter_config.json", "adapter_model.safetensors", "README.md"
RECIPE, PLOT, LOGS = "recipe.json", "loss.png", "tensorboard"  # which training adds
TRAINED_ROWS = "trained_rows.txt"  # likewise
AUDIT = "audit.json"

ALL = {CONFIG, WEIGHTS, CARD, RECIPE, PLOT, LOGS, TRAINED_ROWS, AUDIT}
