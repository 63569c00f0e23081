"""What is timed: an adapter, and requests of a set size that share no text but the template."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvmeld.methods.pair import Pair
from kvmeld_adapters.c2c import layer_maps
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.chat import ChatTokenizer
from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.checkpoints.card import make_card
from kvmeld_adapters.config import FuserConfig
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import download_model, open_model

C2C_SHARER = "HuggingFaceTB/SmolLM2-360M-Instruct"
C2C_RECEIVER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WORDS = (
    "river castle doctor winter engine garden letter island market bridge forest pilot kitchen "
    "storm violin desert teacher harbor lantern mountain wolf train secret orchard mirror"
)


class Sizes(NamedTuple):
    prompt_tokens: int
    max_tokens: int
    max_draft_tokens: int


HEADING = (
    "{sharer} -> {receiver}\n"
    "{prompt_tokens} tokens in, {max_tokens} out; {dtype} on {device}; medians of {requests}"
)


def conditions(
    pair: Pair, device: torch.device, dtype: torch.dtype, sizes: Sizes, requests: int
) -> dict[str, Any]:
    return {
        "sharer": pair.sharer.name,
        "receiver": pair.receiver.name,
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "requests": requests,
        **sizes._asdict(),
    }


def random_fuser(parent: Path, sharer: str | None, receiver: str | None, width: int) -> str:
    """A fuser in the paper's form with every gate open. It costs what a trained one does."""
    references = sharer or C2C_SHARER, receiver or C2C_RECEIVER
    theirs, ours = (open_model(download_model(reference)) for reference in references)
    config = FuserConfig(
        sharer=theirs.spec,
        receiver=ours.spec,
        layer_map=layer_maps.terminal(ours.shape.layers, theirs.shape.layers),
        hidden_dim=width,
        intermediate_dim=width,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        fuser = Fuser(config).to(torch.bfloat16)
    fuser.gate_logit.data.fill_(1)
    native.write(fuser, make_card(fuser, "## Source\n\nRandom weights."), parent / "random")
    return str(parent / "random")


def make_request(tokenizer: ChatTokenizer, sizes: Sizes, seed: int) -> dict[str, Any]:
    """A greedy request that asks for more than the draft's cap allows, and ignores EOS."""
    rng, words = random.Random(seed), _WORDS.split()
    text = f"The {rng.choice(words)} story: write a long one, with these words:"
    while True:
        messages = [{"role": "user", "content": text}]
        missing = sizes.prompt_tokens - len(tokenizer.render(messages).ids)
        if missing <= 0:
            break
        text += "".join(f" {rng.choice(words)}" for _ in range(max(1, missing // 8)))
    if missing < -8:
        raise InputError(f"the shortest prompt has {sizes.prompt_tokens - missing} tokens")
    return {
        "messages": messages,
        "temperature": 0,
        "repetition_penalty": 1,
        "ignore_eos": True,
        "max_tokens": sizes.max_tokens,
        "max_draft_tokens": sizes.max_draft_tokens,
    }
