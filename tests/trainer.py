"""Small training runs on the conformance models."""

import random
import re

import yaml

from support import ROOT, kvmeld, user, write_rows

WORDS = ["river", "sea", "planet", "water", "key", "old", "bank"]

_STAGE = {"rows": 24, "held_out": 4, "batch_size": 4, "learning_rate": 0.01}
BRIDGE = {
    "bridge": {"max_draft_tokens": 8, "layers": 2},
    "wording": {"choice": [{"prompt": "{question} {options}", "replies": [{"prefix": "So"}]}]},
    "stages": {
        "first": _STAGE | {"objective": "reconstruction", "updates": 24, "kinds": {"chat": 1}},
        "second": _STAGE | {"objective": "answer", "updates": 5, "replay_every": 5},
        "third": _STAGE
        | {"objective": "task", "updates": 15, "kinds": {"choice": 2, "evidence": 1}}
        | {"replay_every": 5, "evaluate_every": 4, "select": {"slack": 10}},
    },
}
FUSER = {
    "method": "c2c",
    "wording": BRIDGE["wording"],
    "fuser": {"hidden_dim": 16, "intermediate_dim": 16, "gate_logit": 1},
    "stages": {"only": _STAGE | {"objective": "answer", "updates": 8, "kinds": {"chat": 1}}},
}


def make_rows():
    rng = random.Random(0)

    def sentence():
        return " ".join(rng.choices(WORDS, k=5))

    def exchange():
        return [*user(sentence()), {"role": "assistant", "content": sentence()}]

    rows = [{"messages": exchange() + exchange() * (i % 3 == 0)} for i in range(70)]
    rows += [{"question": sentence(), "choices": WORDS[:3], "answer": i % 3} for i in range(30)]
    rows += [{"question": sentence(), "answer": "sea", "context": sentence()} for _ in range(12)]
    return [*rows, {"messages": [*user("river " * 30000), exchange()[1]]}]


class Trainer:
    def __init__(self, folder):
        self.folder = folder
        self.data = write_rows(folder / "rows.jsonl", make_rows())

    def arguments(self, out, recipe, *flags, sharers=("llama",), receivers=("qwen3",), **changes):
        if isinstance(recipe, dict):
            (self.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
            recipe = self.folder / "recipe.yaml"
        arguments = ["train", recipe, "--data", self.data, "--dtype=float32", *flags]
        arguments += [f"--sharer={ROOT / 'models' / name}" for name in sharers]
        arguments += [f"--receiver={ROOT / 'models' / name}" for name in receivers]
        arguments += [f"--set={k.replace('__', '.')}={value}" for k, value in changes.items()]
        return [*map(str, arguments), f"--out={self.folder / out}"]

    def __call__(self, *arguments, **options):
        return kvmeld(*self.arguments(*arguments, **options))

    def weights(self, out):
        return (self.folder / out / "adapter_model.safetensors").read_bytes()

    def losses(self, out, stage):
        """Matched, Deranged and the receiver alone, from the card."""
        card = (self.folder / out / "README.md").read_text()
        return [
            float(x) for x in re.search(rf"\| {stage} \| \d+ \| \d+ \| (.*) \|", card)[1].split("|")
        ]

    def entry(self, out):
        return {"name": out, "adapters": [{"path": str(self.folder / out)}]}
