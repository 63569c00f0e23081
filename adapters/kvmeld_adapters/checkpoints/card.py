"""An adapter's description, for `kvmeld inspect` and for its README."""

from pathlib import Path

import yaml

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.checkpoints.native import Adapter
from kvmeld_adapters.config import ModelSpec


def describe_shape(spec: ModelSpec) -> str:
    heads = spec.kv_heads
    width = (
        f"{heads} KV heads of {spec.kv_width // heads}" if heads else f"KV width {spec.kv_width}"
    )
    return f"{spec.layers} layers, {width}" if spec.layers else width


def describe(adapter: Adapter) -> dict[str, str]:
    config = adapter.config
    facts = {"Method": str(config.method)}
    for role, spec in (("Sharer", config.sharer), ("Receiver", config.receiver)):
        facts[role] = f"{spec.reference or 'not named'} ({describe_shape(spec)})"
    pairs = sorted(config.layer_map.items())
    facts["Layers (receiver <- sharer)"] = ", ".join(f"{r} <- {s}" for r, s in pairs)
    count = sum(p.numel() for p in adapter.parameters())
    facts["Parameters"] = f"{count:,} in {str(adapter.gate_logit.dtype).removeprefix('torch.')}"
    gates = adapter.gate_logit.float()
    if isinstance(adapter, Fuser):
        facts["Open gates"] = f"{int((gates > 0).sum())} of {gates.numel()}"
        facts["Token alignment"] = adapter.config.alignment
    else:
        facts["Gates"] = f"{gates.tanh().min():.2f} to {gates.tanh().max():.2f}"
        facts["Draft length"] = f"up to {adapter.config.max_draft_tokens} tokens"
    return facts


def provenance_of(card: Path) -> str:
    """What an existing card says after its facts."""
    text = card.read_text(encoding="utf-8-sig") if card.is_file() else ""
    return "".join(text.partition("\n## ")[1:])


def make_card(adapter: Adapter, provenance: str) -> str:
    """A Hub model card. `provenance` is Markdown that says where the weights came from."""
    config = adapter.config
    models = [spec.name for spec in (config.sharer, config.receiver) if spec.revision]
    metadata = {"library_name": "kvmeld", "tags": [config.method]}
    header = yaml.safe_dump(metadata | ({"base_model": models} if models else {}))
    title = "Cache-to-Cache fuser" if config.method == "c2c" else "Draft-KV bridge"
    facts = "\n".join(f"- {name}: {value}" for name, value in describe(adapter).items())
    return f"---\n{header}---\n\n# {title}\n\n{facts}\n\n{provenance.strip()}\n"
