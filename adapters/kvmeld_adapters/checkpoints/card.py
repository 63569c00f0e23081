"""An adapter's description, for `kvmeld inspect` and for its README."""

from pathlib import Path

import yaml

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.c2c.latent import LatentSpace
from kvmeld_adapters.checkpoints.native import Adapter
from kvmeld_adapters.config import ModelSpec

_TITLES = {
    "draft_kv": "Draft-KV bridge",
    "c2c": "Cache-to-Cache fuser",
    "c2c_latent": "Cache-to-Cache latent space",
}


def describe_shape(spec: ModelSpec) -> str:
    heads = spec.kv_heads
    width = (
        f"{heads} KV heads of {spec.kv_width // heads}" if heads else f"KV width {spec.kv_width}"
    )
    return f"{spec.layers} layers, {width}" if spec.layers else width


def _models(adapter: Adapter) -> dict[str, ModelSpec]:
    if not isinstance(adapter, LatentSpace):
        return {"Sharer": adapter.config.sharer, "Receiver": adapter.config.receiver}
    roles = ("Sharer", adapter.config.sharers), ("Receiver", adapter.config.receivers)
    return {f"{role} {n}": spec for role, specs in roles for n, spec in enumerate(specs, 1)}


def _listed(layers: list[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers))


def describe(adapter: Adapter) -> dict[str, str]:
    facts = {"Method": str(adapter.config.method)}
    for role, spec in _models(adapter).items():
        facts[role] = f"{spec.reference or 'not named'} ({describe_shape(spec)})"
    count, dtype = sum(p.numel() for p in adapter.parameters()), next(adapter.parameters()).dtype
    facts["Parameters"] = f"{count:,} in {str(dtype).removeprefix('torch.')}"
    if isinstance(adapter, LatentSpace):
        return facts | {"Latent width": str(adapter.config.latent_width)}
    config = adapter.config
    mapped = ", ".join(f"{r} <- {s}" for r, s in sorted(config.layer_map.items()))
    every = f"each of {_listed(config.receiver_layers)} <- {_listed(config.sharer_layers)}"
    facts["Layers (receiver <- sharer)"] = mapped or every
    gates = adapter.gate_logit.float()
    if isinstance(adapter, Fuser):
        facts["Open gates"] = f"{int((gates > 0).sum())} of {gates.numel()}"
        facts["Token alignment"] = adapter.config.alignment
        projector = ", after a projector" if adapter.config.projected_width else ""
        facts["Form"] = adapter.config.form + projector
    else:
        facts["Form"] = "wide, with a null entry" if adapter.config.wide else "the paper's"
        facts["Paced layers"] = _listed(adapter.paced_layers) or "none"
        facts["Gates"] = f"{gates.tanh().min():.2f} to {gates.tanh().max():.2f}"
        drafts = f"a draft of up to {adapter.config.max_draft_tokens} tokens"
        facts["Message"] = drafts if adapter.config.source == "draft" else "the sharer's prompt"
    return facts


def provenance_of(card: Path) -> str:
    """What an existing card says after its facts."""
    text = card.read_text(encoding="utf-8-sig") if card.is_file() else ""
    return "".join(text.partition("\n## ")[1:])


def make_card(adapter: Adapter, provenance: str) -> str:
    """A Hub model card. `provenance` is Markdown that says where the weights came from."""
    config = adapter.config
    models = [spec.name for spec in _models(adapter).values() if spec.revision]
    metadata = {"library_name": "kvmeld", "tags": [config.method]}
    header = yaml.safe_dump(metadata | ({"base_model": models} if models else {}))
    title = _TITLES[config.method]
    facts = "\n".join(f"- {name}: {value}" for name, value in describe(adapter).items())
    return f"---\n{header}---\n\n# {title}\n\n{facts}\n\n{provenance.strip()}\n"
