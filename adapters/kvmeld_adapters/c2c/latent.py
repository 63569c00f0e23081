"""A shared latent space: a projector for each sharer and a fuser for each receiver.

M sharers and N receivers then need M + N modules. Layers are paired from the output end, through
one latent layer for each layer of the deepest receiver.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from kvmeld_adapters.c2c.fuser import Fuser, Projector
from kvmeld_adapters.c2c.layer_maps import terminal
from kvmeld_adapters.config import FuserConfig, FuserShape, LatentConfig, ModelSpec
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.references import split_revision


class LatentSpace(nn.Module):
    def __init__(self, config: LatentConfig) -> None:
        super().__init__()
        self.config = config
        units = 2 * max(spec.layers or 0 for spec in config.receivers)
        self.sharers = nn.ModuleList(
            Projector(units, spec.kv_width, config.hidden_dim, config.latent_width)
            for spec in config.sharers
        )
        latent = {"sharer": ModelSpec(kv_width=config.latent_width), "projected_width": None}
        self.receivers = nn.ModuleList(
            Fuser(self.pair_config(0, receiver).model_copy(update=latent))
            for receiver in range(len(config.receivers))
        )

    def pair_config(self, sharer: int, receiver: int) -> FuserConfig:
        config = self.config
        theirs, ours = config.sharers[sharer], config.receivers[receiver]
        return FuserConfig(
            sharer=theirs,
            receiver=ours,
            layer_map=terminal(ours.layers or 0, theirs.layers or 0),
            alignment=config.alignments[sharer][receiver],
            projected_width=config.latent_width,
            **config.model_dump(include=set(FuserShape.model_fields)),
        )

    def pair_tensors(self, sharer: int, receiver: int) -> dict[str, Tensor]:
        """The parameters of that pair's fuser. Gradients flow back to the shared ones."""
        tensors: dict[str, Tensor] = dict(self.receivers[receiver].named_parameters())
        units = len(tensors["gate_logit"])
        projector = self.sharers[sharer].named_parameters("projector")
        return tensors | {name: tensor[-units:] for name, tensor in projector}

    def pair(self, sharer: str | None, receiver: str | None) -> Fuser:
        """The fuser for two of the models, by name. Where there is only one, it needs no name."""
        chosen = _find("sharer", sharer, self.config.sharers)
        indices = chosen, _find("receiver", receiver, self.config.receivers)
        with torch.device("meta"):
            fuser = Fuser(self.pair_config(*indices))
        fuser.load_state_dict(self.pair_tensors(*indices), assign=True)
        return fuser.requires_grad_(False)


def _find(role: str, reference: str | None, specs: list[ModelSpec]) -> int:
    if len(specs) == 1:
        return 0
    names = [str(spec.name) for spec in specs]
    spellings = (split_revision(reference)[0], str(Path(reference).resolve())) if reference else ()
    if found := [index for index, name in enumerate(names) if name in spellings]:
        return found[0]
    raise InputError(f"this latent space needs --{role}, as one of {', '.join(names)}")
