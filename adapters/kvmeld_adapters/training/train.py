"""A whole run: probe, run the sharer, fit, train, evaluate, save."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import yaml
from rich.progress import Progress

from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.checkpoints.card import make_card
from kvmeld_adapters.checkpoints.load import check_fit, load_adapter
from kvmeld_adapters.config import BridgeConfig
from kvmeld_adapters.data.rows import read_rows
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel, download_model, open_model
from kvmeld_adapters.training import warm_start
from kvmeld_adapters.training.examples import Examples
from kvmeld_adapters.training.loop import Learner, Losses
from kvmeld_adapters.training.recipe import Recipe
from kvmeld_adapters.training.sharer import CachedSharer, Sharer
from kvmeld_adapters.training.storage import WorkFolder

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 64


def train(
    recipe: Recipe,
    out: Path,
    start_sharer: Callable[[LanguageModel], Sharer],
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
) -> None:
    """Train a bridge into the folder `out`. Until it is done, its work is in `out`.work."""
    native.require_vacant(out)
    rows = [row for path in recipe.data for row in read_rows(path)]
    sharer, receiver = (open_model(download_model(m)) for m in (recipe.sharer, recipe.receiver))
    earlier = load_adapter(recipe.start_from) if recipe.start_from else None
    if earlier:
        if not isinstance(earlier, Bridge):
            raise InputError(f"start_from must be a bridge, and {recipe.start_from} is a fuser")
        check_fit(earlier, sharer, receiver)
    source = Examples(recipe, rows, sharer, receiver)
    chosen = [source.choose(stage) for stage in recipe.stages]
    log.info(
        "Read %d rows and chose %d; passed over %d with no answer or over %d prompt tokens",
        *(len(rows), sum(map(len, chosen)), len(source.skipped), recipe.max_prompt_tokens),
    )
    identity = recipe.model_dump(mode="json") | {
        "data": hashlib.sha256(repr(chosen).encode()).hexdigest(),
        "sharer": sharer.spec.reference,
        "receiver": receiver.spec.reference,
        "dtype": str(dtype),
    }
    work = WorkFolder(Path(f"{out.resolve()}.work"), identity)

    if earlier:
        layer_map = earlier.config.layer_map
    else:
        count = min(recipe.layers, sharer.shape.layers, receiver.shape.layers)
        layers = (_probe(model, count, device, dtype) for model in (receiver, sharer))
        layer_map = dict(zip(*layers, strict=True))
    config = BridgeConfig(
        sharer=sharer.spec,
        receiver=receiver.spec,
        layer_map=layer_map,
        max_draft_tokens=recipe.max_draft_tokens,
        evidence_prompt=recipe.evidence_prompt,
        answer_ratio=recipe.answer_ratio,
        temperature=0,
    )
    bridge = Bridge(config).to(device)
    log.info("Receiver layers %s read %s", bridge.receiver_layers, bridge.sharer_layers)

    run = CachedSharer(lambda: start_sharer(sharer), work.path, progress)
    taught, held_out = [], []
    for stage, stage_rows in zip(recipe.stages, chosen, strict=True):
        examples = source.build(stage, stage_rows, run, bridge.sharer_layers)
        cut = min(int(len(examples) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        held_out.append(examples[:cut])
        taught.append(examples[cut:])
    del run  # and the sharer's weights with it

    fitted = taught[0][: recipe.warm_start.examples]
    scale = warm_start.feature_scale(fitted).to(device)
    learner = Learner(bridge, receiver.load_hooked(device, dtype), scale)
    if earlier:
        bridge.load_state_dict(earlier.state_dict())
        bridge.weight.data *= bridge.inputs(scale)
    else:
        log.info("Fitting the warm start")
        warm_start.fit(bridge, learner.receiver, fitted, scale, recipe.warm_start)
    learner.train(recipe, taught, work, progress)

    scores = [
        (stage.objective, len(examples), learner.evaluate(examples))
        for stage, examples in zip(recipe.stages, held_out, strict=True)
        if len(examples) > 1
    ]
    for objective, _, losses in scores:
        log.info("Held-out %s loss: %.2f (%.2f deranged, %.2f alone)", objective, *losses)
    bridge.weight.data /= bridge.inputs(scale)
    native.write(bridge.to(dtype), make_card(bridge, _provenance(recipe, scores)), out)
    shutil.rmtree(work.path)


def _probe(model: LanguageModel, count: int, device: torch.device, dtype: torch.dtype) -> list[int]:
    prefix = model.tokenizer.render([{"role": "user", "content": "Hello."}]).ids
    scores = warm_start.copying_scores(model.load_hooked(device, dtype), prefix)
    return warm_start.best_layers(scores, count)


def _provenance(recipe: Recipe, scores: Sequence[tuple[str, int, Losses]]) -> str:
    settings = recipe.model_dump(mode="json", exclude_none=True)
    settings["data"] = [path.name for path in recipe.data]
    recipe_text = yaml.safe_dump(settings, sort_keys=False)
    text = f"## Training\n\n`kvmeld train` with this recipe:\n\n```yaml\n{recipe_text}```\n"
    if scores:
        text += (
            "\n## Held-out loss\n\nNats per token, on rows set aside from each stage. "
            "Deranged gives each row another row's message.\n\n"
            "| Stage | Rows | Matched | Deranged | Receiver alone |\n|---|---|---|---|---|\n"
        )
    for objective, rows, losses in scores:
        text += f"| {objective} | {rows} | {' | '.join(f'{loss:.2f}' for loss in losses)} |\n"
    return text
