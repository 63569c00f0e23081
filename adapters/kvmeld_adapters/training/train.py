"""A whole run: read the data, prepare the method's learner, train, evaluate, save."""

import logging
import shutil
from contextlib import closing
from pathlib import Path

import torch

from kvmeld_adapters.checkpoints import layout, native
from kvmeld_adapters.checkpoints.card import make_card
from kvmeld_adapters.checkpoints.load import locate
from kvmeld_adapters.checkpoints.trained_rows import (
    fingerprint,
    read_trained_rows,
    write_trained_rows,
)
from kvmeld_adapters.draft_kv.paper import PaperBridge
from kvmeld_adapters.draft_kv.wide import WideBridge
from kvmeld_adapters.models import download_model, open_model
from kvmeld_adapters.training.bridge.paper_learner import PaperLearner
from kvmeld_adapters.training.bridge.prepare import Prepared
from kvmeld_adapters.training.bridge.wide_learner import WideLearner
from kvmeld_adapters.training.curves import plot
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.fuser.learner import FuserLearner
from kvmeld_adapters.training.learner import Learner
from kvmeld_adapters.training.loop import Loop
from kvmeld_adapters.training.provenance import provenance
from kvmeld_adapters.training.recipe import Recipe
from kvmeld_adapters.training.resume import describe_run, work_path
from kvmeld_adapters.training.setting import Setting
from kvmeld_adapters.training.steps import Steps
from kvmeld_adapters.training.work import WorkFolder

log = logging.getLogger(__name__)


def train(recipe: Recipe, out: Path, setting: Setting, command: str, overwrite: bool) -> None:
    """Train an adapter into the folder `out`. Until it is done, its work is in `out`.work."""
    native.require_vacant(out, overwrite)
    deck = Deck(recipe)
    sharers, receivers = (
        [open_model(download_model(reference)) for reference in references]
        for references in (recipe.sharer, recipe.receiver)
    )
    run = describe_run(recipe, deck, sharers, receivers, str(setting.dtype), out)
    with closing(WorkFolder(work_path(out), run, setting.processes)) as work:
        torch.manual_seed(recipe.seed)
        learner: Learner = (
            FuserLearner(recipe, deck, sharers, receivers, setting)
            if recipe.method == "c2c"
            else bridge_learner(Prepared(recipe, deck, sharers[0], receivers[0], setting))
        )
        torch.manual_seed(recipe.seed)  # loading a model may have drawn numbers
        steps = Steps(learner, setting.processes, recipe.micro_batch_tokens)
        loop = Loop(recipe, steps, work, setting.meter)
        state = loop.run()
        losses = {name: loop.held_out_losses(name) for name in learner.pools}
        if not work.logs:  # not the main process
            return
        adapter = learner.adapter().to(setting.dtype)
        card = make_card(adapter, provenance(recipe, command, deck, learner.pools, losses, state))
        earlier = read_trained_rows(locate(recipe.start_from)) if recipe.start_from else set()
        with native.writing(adapter, card, out, overwrite) as staged:
            if state.points:
                plot(state.points, staged / layout.PLOT)
                shutil.copytree(work.logs, staged / layout.LOGS)
            (staged / layout.RECIPE).write_text(recipe.model_dump_json(indent=2), encoding="utf-8")
            write_trained_rows(staged, earlier | set(map(fingerprint, deck.taught_rows)))
        work.remove()


def bridge_learner(prepared: Prepared) -> Learner:
    if isinstance(prepared.bridge, WideBridge):
        return WideLearner(prepared, prepared.bridge)
    assert isinstance(prepared.bridge, PaperBridge)
    return PaperLearner(prepared, prepared.bridge)
