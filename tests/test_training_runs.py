"""What any training run promises: its recipes, files, resuming, cache and processes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kvmeld.cli import train as train_command
from kvmeld_adapters.cache import DiskCache
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.learner import Pool
from kvmeld_adapters.training.loop import schedule
from kvmeld_adapters.training.recipe import load_recipe
from kvmeld_adapters.training.steps import Steps
from kvmeld_adapters.yaml_files import RECIPES
from support import DEVICE, write_rows
from trainer import BRIDGE, FUSER, make_rows

MODELS = {"sharer": "a", "receiver": "b"}
on_a_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's gradients are not reproducible")


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_every_bundled_recipe_runs_when_cut_down(train, name):
    recipe = load_recipe(name, MODELS | {"data": "x"})
    small = {"rows": 6, "updates": 5, "batch_size": 2, "held_out": 1, "min_tokens": 0}
    small |= {"max_draft_tokens": 4, "whole": False, "max_prompt_tokens": 300}
    changes = {f"stages__{s}__{k}": v for s in recipe.stages for k, v in small.items()}
    assert not recipe.bridge.paced
    changes |= {"fuser__hidden_dim": 8, "fuser__intermediate_dim": 8, "overfit_check": "null"}
    train("new", name, sharers=["qwen2"], bridge__layers=2, **changes)
    card = (train.folder / "new/README.md").read_text()
    assert all(f"| {stage} |" in card for stage in recipe.stages)
    assert f"kvmeld train {name} --out new --sharer qwen2" in card


def test_the_papers_schedule_replays_every_fifth_update():
    recipe = load_recipe("draft-kv-paper", MODELS)
    updates = list(schedule(recipe, "task", dict.fromkeys(recipe.stages, Pool([*range(99)], []))))
    assert [u.source for u in updates] == (["task"] * 4 + ["reconstruction"]) * 1000
    assert {(len(u.batch), u.rate) for u in updates} == {(16, 1)}
    assert sum(u.evaluates for u in updates[:-1]) == 4000 // 250


@pytest.mark.parametrize("recipe", [BRIDGE, FUSER])
def test_an_overlong_row_is_passed_over_and_counted(train, recipe):
    stage = next(iter(recipe["stages"].values())) | {"rows": 999, "updates": 1}
    result = train("new", recipe | {"stages": {"all": stage}})
    assert "passed over 1 with a prompt over 1024 tokens" in result.stderr


def test_held_out_and_excluded_rows_are_never_taught(tmp_path):
    rows = make_rows()
    banned = [row | {"question": f" {row['question'].upper()}?"} for row in rows[70:80]]
    data, exclude = (
        str(write_rows(tmp_path / f"{n}.jsonl", r)) for n, r in enumerate((rows * 2, banned))
    )
    greedy = [f"stages.{name}.rows=999" for name in ("reconstruction", "collaboration")]
    recipe = load_recipe("quick", MODELS | {"data": data, "exclude": exclude}, greedy)
    hands = Deck(recipe).deal(lambda stage, posed: None).values()
    taught, held = ({repr(p.row) for hand in hands for p in hand[part]} for part in (0, 1))
    assert held and not taught & held
    assert not any(repr(row["question"]) in text for row in rows[70:80] for text in taught)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("stages.collaboration.guards=0", "stages.collaboration.guards: Extra inputs"),
        ("seed", "name=value"),
        ("sharer=[a, b]", "latent_width"),
        ("wording={chat: [{prompt: '{question.__class__}'}]}", "is not one of question"),
        ("wording=nope", "not a file or one of the wordings"),
        ("stages.collaboration.learning_rate=.nan", "finite"),
        ("bridge.paced=2", "set bridge.wide to null"),
    ],
)
def test_a_bad_recipe_is_explained(change, reason):
    with pytest.raises(InputError, match=reason):
        load_recipe("quick", MODELS | {"data": "x"}, [change])


def test_an_output_is_replaced_only_when_asked_and_only_if_it_is_an_adapter(train):
    train("new", FUSER)
    before = train.weights("new")
    with pytest.raises(InputError, match="already exists"):
        train("new", FUSER)
    train("new", FUSER, "--overwrite", "--seed=1")
    assert train.weights("new") != before and not (train.folder / "new.work").exists()
    (train.folder / "new/notes.txt").touch()
    with pytest.raises(InputError, match=r"notes\.txt"):
        train("new", FUSER, "--overwrite")


@pytest.mark.parametrize("config", [None, '{"peft_type": "LORA"}'])
def test_overwrite_spares_a_folder_that_only_looks_like_an_adapter(train, config):
    (train.folder / "mine/tensorboard").mkdir(parents=True)
    (train.folder / "mine/README.md").write_text("My notes")
    if config:
        (train.folder / "mine/adapter_config.json").write_text(config)
    with pytest.raises(InputError, match="holds no kvmeld adapter"):
        train("mine", FUSER, "--overwrite")
    assert (train.folder / "mine/README.md").read_text() == "My notes"


def test_what_a_kill_during_the_save_leaves_is_gone_after_the_next(train, monkeypatch):
    def killed(*_):  # a copy of the moment is all that a kill would leave
        shutil.copytree(train.folder, train.folder / "moment", ignore=lambda *_: ["moment"])
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("kvmeld_adapters.training.train.plot", killed)
        train("new", FUSER)
    shutil.copytree(train.folder / "moment", train.folder, dirs_exist_ok=True)
    shutil.rmtree(train.folder / "moment")
    train("new", FUSER)
    assert {p.name for p in train.folder.iterdir() if p.is_dir()} == {"cache", "new"}


@on_a_cpu
@pytest.mark.parametrize(("recipe", "dies_at"), [(BRIDGE, 22), (BRIDGE, 42), (FUSER, 22)])
def test_an_interrupted_run_resumes_to_the_same_result(train, monkeypatch, recipe, dies_at):
    longer = {"stages__only__updates": 25} if recipe is FUSER else {}
    train("straight", recipe, "--cache-dir", train.folder / "other", **longer)
    update, calls = Steps.update, iter(range(dies_at))

    def failing(*arguments):
        if next(calls, None) is None:
            raise MemoryError
        return update(*arguments)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Steps, "update", failing)
        train("resumed", recipe, **longer)
    with pytest.raises(InputError, match=r"other settings \(.*seed"):
        train("resumed", recipe, "--seed=1", **longer)
    monkeypatch.delattr(train_command, "_start_sharer")  # its messages are on disk
    assert f"Resuming after update {dies_at - 2}" in train("resumed", recipe, **longer).stderr
    assert train.weights("straight") == train.weights("resumed")

    curves = []
    for name in ("straight", "resumed"):
        assert (train.folder / name / "loss.png").read_bytes().startswith(b"\x89PNG")
        logs = EventAccumulator(str(train.folder / name / "tensorboard")).Reload()
        curves.append(
            {t: [(e.step, e.value) for e in logs.Scalars(t)] for t in logs.Tags()["scalars"]}
        )
    assert curves[0] == curves[1] and len(curves[0]) >= 4


def test_a_run_past_the_disk_budget_keeps_to_it_and_learns_the_same(train):
    train("roomy", BRIDGE, "--cache-dir", train.folder / "other")
    assert "The cache is full" in train("tight", BRIDGE, "--cache-size=100KB").stderr
    assert 50_000 < sum(f.stat().st_size for f in (train.folder / "cache").iterdir()) <= 100_000
    assert train.losses("tight", "third") == pytest.approx(train.losses("roomy", "third"), abs=0.02)


def test_the_cache_evicts_the_oldest_of_its_own_files_and_repairs_damage(tmp_path):
    entry, mine = {"x": torch.zeros(250)}, tmp_path / "notes.txt"
    mine.write_text("x" * 9999)
    DiskCache(tmp_path, 4000).put([(key, entry) for key in "abc"])
    for age, key in enumerate("cab"):
        os.utime(DiskCache(tmp_path, 4000)._path(key), (age, age))
    cache = DiskCache(tmp_path, 4000)
    cache.put([("d", entry)])
    assert [key in cache for key in "abcd"] == [True, True, False, True] and mine.exists()
    cache._path("a").write_bytes(b"cut short")
    assert cache.fetch("ab", lambda missing: [{"x": torch.tensor(missing)}])[0]["x"].tolist() == [0]


@on_a_cpu
def test_two_processes_train_what_one_does(train):
    recipe = BRIDGE | {
        "stages": {k: v | {"learning_rate": 1e-3} for k, v in BRIDGE["stages"].items()}
    }
    train("one", recipe)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += [
        "--local-addr=127.0.0.1",
        "-m",
        "kvmeld",
        *train.arguments("two", recipe, "--device=cpu"),
    ]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.count("Saved") == 1, result.stderr
    one, two = (load_adapter(str(train.folder / name)).state_dict() for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-3, rtol=1e-2)
    assert (
        json.loads((train.folder / "two/recipe.json").read_text())["stages"].keys()
        == recipe["stages"].keys()
    )
