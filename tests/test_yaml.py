"""YAML values are read as they were typed, or refused."""

import pickle
import runpy
import sys
from types import SimpleNamespace

import pytest
import yaml

from kvmeld.settings import load_settings
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.training.recipe import Recipe, load_recipe
from kvmeld_adapters.yaml_files import RECIPES

REQUIRED = dict.fromkeys(("sharer", "receiver", "data"), "x")


def settings_from(tmp_path, text):
    (path := tmp_path / "kvmeld.yaml").write_text(text)
    return load_settings(path)


@pytest.mark.parametrize(
    "text", ["0777", "2.50", "1_000", "0x1F", "12:30", "+7", "2026-01-02", "7"]
)
def test_text_that_looks_like_a_number_keeps_its_spelling(tmp_path, text):
    models = f"models:\n- name: {text}\n  sharer: s\n  receiver: r"
    settings = settings_from(tmp_path, f"api_key:\n- {text}\n{models}")
    assert (settings.api_key, settings.models[0].name) == ([text], text)


def test_numbers_are_decimal_and_reach_a_worker_as_plain_numbers(tmp_path):
    text = "max_running: 010\nmax_waiting: 1_000\nvllm: {m: {share: 0.90, eager: yes, n: 1_0}}"
    settings = pickle.loads(pickle.dumps(settings_from(tmp_path, text)))
    assert (settings.max_running, settings.max_waiting) == (10, 1000)
    arguments = [(value, type(value)) for value in settings.vllm["m"].values()]
    assert arguments == [(0.9, float), (True, bool), (10, int)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("port: 1\neager: true\nport: 2", "key port is repeated .*line 3"),
        ("models: [{name: a, name: b, sharer: s, receiver: r}]", "key name is repeated"),
        ("models: [{name: no, sharer: s, receiver: r}]", "name: .*put it in quotes"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, text, reason):
    with pytest.raises(InputError, match=reason):
        settings_from(tmp_path, text)


def test_a_merged_key_may_be_overridden(tmp_path):
    text = "models: [&a {name: a, sharer: s, receiver: r}, {<<: *a, name: b}]"
    assert [entry.name for entry in settings_from(tmp_path, text).models] == ["a", "b"]


def test_assignments_follow_the_same_rules_and_have_no_comments():
    recipe = load_recipe("quick", REQUIRED, ["seed=010", "bridge.instruction=Repeat note #1."])
    assert (recipe.seed, recipe.bridge.instruction) == (10, "Repeat note #1.")
    with pytest.raises(InputError, match="key 1 is repeated"):
        load_recipe("quick", REQUIRED, ["bridge.layer_map={1: 2, 1: 3}"])


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_bundled_recipe_means_what_standard_yaml_says(path):
    standard = Recipe.model_validate(yaml.safe_load(path.read_bytes()) | REQUIRED)
    assert load_recipe(path.stem, REQUIRED).model_dump_json() == standard.model_dump_json()


def test_a_key_that_ray_has_read_as_a_number_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(serve=None))
    build = runpy.run_module("kvmeld.api.ray")["build"]
    with pytest.raises(InputError, match="put api_key in quotes"):
        build({"api_key": 0o123456})
