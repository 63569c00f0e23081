"""The fuser, or the latent space, that a recipe asks for."""

import torch

from kvmeld_adapters.c2c import layer_maps
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.c2c.latent import LatentSpace
from kvmeld_adapters.checkpoints.fit import check_fit
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.config import Alignment, FuserConfig, FuserShape, LatentConfig
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel, can_share_ids
from kvmeld_adapters.training.recipe import FuserPlan, Recipe


def new_module(
    recipe: Recipe, sharers: list[LanguageModel], receivers: list[LanguageModel]
) -> Fuser | LatentSpace:
    plan, sharer, receiver = recipe.fuser, sharers[0], receivers[0]
    if recipe.start_from:
        return _earlier(recipe.start_from, plan, sharer, receiver)
    shape = plan.model_dump(include=set(FuserShape.model_fields))
    module: Fuser | LatentSpace
    if plan.latent_width:
        if plan.layer_map != "terminal":
            raise InputError("a latent space pairs layers from the output end: use `terminal`")
        module = LatentSpace(
            LatentConfig(
                sharers=[model.spec for model in sharers],
                receivers=[model.spec for model in receivers],
                latent_width=plan.latent_width,
                alignments=[[_alignment(plan, s, r) for r in receivers] for s in sharers],
                **shape,
            )
        )
    else:
        pair_layers = getattr(layer_maps, plan.layer_map)
        module = Fuser(
            FuserConfig(
                sharer=sharer.spec,
                receiver=receiver.spec,
                layer_map=pair_layers(receiver.shape.layers, sharer.shape.layers),
                alignment=_alignment(plan, sharer, receiver),
                projected_width=receiver.shape.width if plan.projector else None,
                **shape,
            )
        )
    for name, parameter in module.named_parameters():
        if name.endswith("gate_logit") and plan.form == "gate":
            parameter.data.fill_(plan.gate_logit)
        elif "update_out" in name and plan.zero_start:
            parameter.data.zero_()
    return module


def pair_fuser(module: Fuser | LatentSpace, sharer: int, receiver: int) -> Fuser:
    """In a latent space, a pair's fuser has no weights of its own."""
    if isinstance(module, Fuser):
        return module
    with torch.device("meta"):
        return Fuser(module.pair_config(sharer, receiver))


def _alignment(plan: FuserPlan, sharer: LanguageModel, receiver: LanguageModel) -> Alignment:
    if plan.alignment not in ("auto", "none"):
        return plan.alignment
    if can_share_ids(sharer, receiver):
        return "none"
    if plan.alignment == "none":
        raise InputError(
            f"{sharer.name} and {receiver.name} have different vocabularies, "
            "so fuser.alignment must be first or longest"
        )
    return "longest"


def _earlier(name: str, plan: FuserPlan, sharer: LanguageModel, receiver: LanguageModel) -> Fuser:
    fuser = load_adapter(name)
    if not isinstance(fuser, Fuser) or plan.latent_width:
        raise InputError(
            f"a c2c recipe can start only from one pair's fuser, and {name} is not one"
        )
    check_fit(fuser, sharer, receiver)
    wanted = fuser.config.alignment if plan.alignment == "auto" else plan.alignment
    alignment = _alignment(plan.model_copy(update={"alignment": wanted}), sharer, receiver)
    changes = {"sharer": sharer.spec, "receiver": receiver.spec, "alignment": alignment}
    fuser.config = fuser.config.model_copy(update=changes)
    return fuser.float().requires_grad_()
