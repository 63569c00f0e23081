"""What a trained adapter's card says about its run."""

from pathlib import Path

from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.learner import Pool
from kvmeld_adapters.training.recipe import Recipe
from kvmeld_adapters.training.steps import Losses
from kvmeld_adapters.training.work import State


def provenance(
    recipe: Recipe,
    command: str,
    deck: Deck,
    pools: dict[str, Pool],
    losses: dict[str, Losses | None],
    state: State,
) -> str:
    lines = ["## Training", "", "```sh", command, "```", "", "| Data | Rows | Licence |"]
    lines.append("|---|---|---|")
    for reference, size in zip(recipe.data, deck.sizes, strict=True):
        name = Path(reference).name if Path(reference).expanduser().exists() else reference
        credit = next((v for k, v in recipe.licences.items() if k in name), "Not stated")
        lines.append(f"| `{name}` | {size:,} | {credit} |")
    lines += [
        "",
        f"{state.update:,} updates. Losses are nats a token under the final weights, on rows "
        "that no stage taught. Deranged gives each row another row's message.",
        "",
        "| Stage | Examples | Held out | Matched | Deranged | Receiver alone |",
        "|---|---|---|---|---|---|",
    ]
    for name, (taught, held_out) in pools.items():
        figures = " | ".join(f"{loss:.3f}" for loss in losses[name] or ()) or "| |"
        lines.append(f"| {name} | {len(taught):,} | {len(held_out):,} | {figures} |")
    for name, update in state.selected.items():
        lines += ["", f"The held-out rows of `{name}` chose its snapshot, at update {update:,}."]
    return "\n".join(lines)
