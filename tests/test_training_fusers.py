"""Training fusers on the conformance models."""

import pytest
import torch
from safetensors.torch import load_file

from kvmeld_adapters.c2c import layer_maps
from kvmeld_adapters.c2c.fuser import gumbel_gates
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.data.row import Row
from kvmeld_adapters.data.wording import Reply, Wording, pose
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.training.fuser import learner as fuser_learner
from kvmeld_adapters.training.recipe import Stage
from support import GREEDY, ROOT, ask_all, assert_close, kvmeld, make_service, model, user
from trainer import FUSER

HISTORY = [*user("old bank"), {"role": "assistant", "content": "water"}]


def check_served(learner, service, name, pair=(0, 0)):
    """Training's loss on a served answer is that answer's own log-probability."""
    body = GREEDY | {"model": name, "messages": [*HISTORY, *user("river sea")], "max_tokens": 6}
    helped, alone = ask_all(service, [body, body | {"method": "receiver_only"}])
    assert (helped.first - alone.first).abs().max() > 1e-3
    posed = pose(Row("chat", "river sea", ("x",), HISTORY), Wording(replies=[Reply()]), "both", 0)
    (example,) = learner._build(Stage(objective="answer", rows=1, updates=1), posed, pair)
    batch = [learner.pools["only"].taught[0], example._replace(target=helped.tokens)]
    learner.relax(None, 0)
    assert_close(learner.losses(batch)[1].detach(), -sum(helped.logprobs), 1e-3)


@pytest.mark.parametrize(
    ("sharer", "receiver", "changes", "alignment"),
    [
        ("qwen2", "qwen3", {}, "none"),
        ("llama", "qwen3", {"fuser__layer_map": "depth_normalised"}, "longest"),
        ("qwen3", "gemma3", {"fuser__alignment": "first"}, "first"),
        ("qwen2", "qwen3", {"fuser__form": "project"}, "none"),
        ("qwen2", "qwen3", {"fuser__form": "fuse"}, "none"),
        ("qwen2", "qwen3", {"fuser__projector": True}, "none"),
    ],
)
def test_a_fuser_learns_and_serves_what_was_trained(
    train, learners, sharer, receiver, changes, alignment
):
    train("new", FUSER, sharers=[sharer], receivers=[receiver], **changes)
    matched, _, alone = train.losses("new", "only")
    assert matched < alone
    config = load_adapter(str(train.folder / "new")).config
    pair_layers = getattr(layer_maps, changes.get("fuser__layer_map", "terminal"))
    assert config.layer_map == pair_layers(model(receiver).shape.layers, model(sharer).shape.layers)
    assert config.alignment == alignment
    check_served(learners[0], make_service([train.entry("new")]), "new")


def test_project_replaces_the_receivers_kv_and_only_gate_trains_its_gates(train):
    for form in ("project", "fuse", "gate"):
        train(form, FUSER, fuser__form=form, stages__only__updates=2)
    project, fuse, gate = (load_adapter(str(train.folder / f)) for f in ("project", "fuse", "gate"))
    assert (fuse.gate_logit == 1).all() and (gate.gate_logit != 1).all()
    units, (_, *theirs), (_, *ours) = len(project.units), model("llama").shape, model("qwen3").shape
    sent, own = torch.randn(units, 3, *theirs), torch.randn(2, units, 3, *ours)
    assert_close(*(kv + project.additions(sent, kv) for kv in own))


def test_gates_anneal_from_soft_to_sampled(train, monkeypatch):
    logits = torch.full([4000], 1.0)
    soft, hard = (gumbel_gates(logits, temperature, 0) for temperature in (1, 0.001))
    assert ((soft > 0.1) & (soft < 0.9)).float().mean() > 0.6
    assert ((hard > 0.1) & (hard < 0.9)).float().mean() < 0.005
    assert_close(hard.mean(), logits[0].sigmoid(), 0.02)
    seen = {}
    monkeypatch.setattr(
        fuser_learner,
        "gumbel_gates",
        lambda x, t, seed: gumbel_gates(x, seen.setdefault(seed, t), seed),
    )
    train("new", FUSER)
    assert_close(torch.tensor([*seen.values()]), torch.linspace(1, 0.001, 8), 1e-6)


def test_a_latent_space_serves_every_pair_from_one_module_for_each_model(train, learners):
    sharers, receivers = ["qwen2", "llama"], ["qwen3", "gemma3"]
    train("new", FUSER, sharers=sharers, receivers=receivers, fuser__latent_width=12)
    folder = train.folder / "new"
    modules = {".".join(k.split(".")[:2]) for k in load_file(folder / "adapter_model.safetensors")}
    assert modules == {"sharers.0", "sharers.1", "receivers.0", "receivers.1"}
    entries = {
        (s, r): train.entry("new")
        | {"name": f"{s}{r}", "sharer": str(ROOT / "models" / sharer)}
        | {"receiver": str(ROOT / "models" / receiver)}
        for s, sharer in enumerate(sharers)
        for r, receiver in enumerate(receivers)
    }
    service = make_service(list(entries.values()))
    for pair, entry in entries.items():
        check_served(learners[0], service, entry["name"], pair)
    assert "Receiver 2" in kvmeld("inspect", folder).stdout
    with pytest.raises(InputError, match="needs --sharer"):
        make_service([train.entry("new")])
    kvmeld(
        "convert",
        folder,
        train.folder / "one",
        *(f"--{k}={entries[1, 0][k]}" for k in ("sharer", "receiver")),
    )
    check_served(learners[0], make_service([train.entry("one")]), "one", (1, 0))
