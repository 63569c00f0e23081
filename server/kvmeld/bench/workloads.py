"""What is timed: an adapter, and requests of a set size that share only their system prompt."""

import random
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvmeld_adapters.c2c import layer_maps
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.chat import ChatTokenizer, Messages
from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.checkpoints.card import make_card
from kvmeld_adapters.config import BridgeConfig, FuserConfig
from kvmeld_adapters.draft_kv.paper import PaperBridge
from kvmeld_adapters.models import LanguageModel, download_model, open_model

Json = dict[str, Any]

C2C_SHARER = "HuggingFaceTB/SmolLM2-360M-Instruct"
C2C_RECEIVER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (
    "river castle doctor winter engine garden letter island market bridge forest pilot kitchen "
    "storm violin desert teacher harbor lantern mountain wolf train secret orchard mirror"
)
_BRIDGE_LAYERS = 4
_FEWEST_WORDS = 3


class Sizes(NamedTuple):
    prompt_tokens: int
    max_tokens: int
    max_draft_tokens: int


def random_fuser(parent: Path, sharer: str | None, receiver: str | None, width: int = 1024) -> str:
    """A fuser in the paper's form with every gate open. It costs what a trained one does."""
    theirs, ours = _open(sharer or C2C_SHARER), _open(receiver or C2C_RECEIVER)
    config = FuserConfig(
        sharer=theirs.spec,
        receiver=ours.spec,
        layer_map=layer_maps.terminal(ours.shape.layers, theirs.shape.layers),
        hidden_dim=width,
        intermediate_dim=width,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return _write(Fuser(config), parent / "random-fuser")


def random_bridge(parent: Path, sharer: str, receiver: str) -> str:
    """A bridge in the paper's form, into the receiver's last layers."""
    theirs, ours = _open(sharer), _open(receiver)
    pairs = sorted(layer_maps.depth_normalised(ours.shape.layers, theirs.shape.layers).items())
    layer_map = dict(pairs[-_BRIDGE_LAYERS:])
    bridge = PaperBridge(BridgeConfig(sharer=theirs.spec, receiver=ours.spec, layer_map=layer_map))
    bridge.weight.data.normal_(0, theirs.shape.width**-0.5, generator=torch.Generator())
    return _write(bridge, parent / "random-bridge")


def _open(reference: str) -> LanguageModel:
    return open_model(download_model(reference))


def _write(adapter: PaperBridge | Fuser, folder: Path) -> str:
    adapter.to(torch.bfloat16).gate_logit.data.fill_(1)
    native.write(adapter, make_card(adapter, "## Source\n\nRandom weights."), folder)
    return str(folder)


class Requests:
    """Each is greedy, ignores EOS, asks for a long draft, and begins with words of its own."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer, self._seeds = tokenizer, count()
        self.shortest = self._length(_asking(WORDS.split()[:_FEWEST_WORDS]))

    def make(self, sizes: Sizes, method: str | None = None) -> Json:
        rng, known = random.Random(next(self._seeds)), WORDS.split()
        words = rng.choices(known, k=_FEWEST_WORDS)
        while (missing := sizes.prompt_tokens - self._length(_asking(words))) > 0:
            words += rng.choices(known, k=max(1, missing // 8))
        return {
            "messages": _asking(words),
            "method": method,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "max_tokens": sizes.max_tokens,
            "max_draft_tokens": sizes.max_draft_tokens,
        }

    def _length(self, messages: Messages) -> int:
        return len(self._tokenizer.render(messages).ids)


def _asking(words: list[str]) -> Messages:
    return [{"role": "user", "content": f"{' '.join(words)}. Write a long story with these words."}]
