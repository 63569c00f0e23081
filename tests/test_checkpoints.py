"""Our format and the authors', from disk and from the Hub."""

import fnmatch
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from kvmeld.cli.main import app
from kvmeld_adapters.c2c import layer_maps
from kvmeld_adapters.checkpoints import load
from kvmeld_adapters.checkpoints.fit import check_fit
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.errors import InputError
from support import (
    CASES,
    ROOT,
    ask_all,
    assert_logits,
    body_for,
    entry_for,
    make_service,
    model,
)

FUSER, BRIDGE = ROOT / "c2c/qwen3+llama_Fuser", ROOT / "draft_kv/qwen3_to_qwen2/best.pt"


def kvmeld(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_pickle(path, change):
    content = torch.load(path, weights_only=True)
    change(content)
    torch.save(content, path)


def same_tensors(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture
def fuser(tmp_path):
    return shutil.copytree(FUSER, tmp_path / "fuser")


@pytest.fixture
def ours(tmp_path):
    kvmeld("convert", BRIDGE, tmp_path / "ours")
    return tmp_path / "ours"


@pytest.mark.parametrize("name", ["aligned_longest", "qwen2_to_qwen3_cap"])
def test_a_converted_adapter_serves_the_same(tmp_path, name):
    entry = entry_for(CASES[name])
    (adapter,), out = entry["adapters"], tmp_path / "out"
    kvmeld(
        "convert",
        adapter["path"],
        out,
        "--sharer",
        adapter["sharer"],
        "--receiver",
        entry["receiver"],
    )
    assert same_tensors(load_adapter(str(out)), load_adapter(adapter["path"]))
    service = make_service([{"name": name, "adapters": [{"path": str(out)}]}])
    assert_logits(ask_all(service, [body_for(CASES[name])])[0].first, CASES[name]["logits"])


def test_convert_never_overwrites_and_keeps_the_card(ours, tmp_path):
    with (ours / "README.md").open("a") as card:
        card.write("\n## Notes\n\nMine.\n")
    with pytest.raises(InputError, match="already exists"):
        kvmeld("convert", FUSER, ours)
    kvmeld("convert", ours, tmp_path / "copy")
    assert (tmp_path / "copy/README.md").read_text() == (ours / "README.md").read_text()


def test_inspect():
    text = kvmeld("inspect", FUSER)
    assert (
        "0 <- 1, 1 <- 2, 2 <- 3, 3 <- 4" in text
        and "longest" in text
        and "2 KV heads of 32" in text
    )
    assert json.loads(kvmeld("inspect", BRIDGE.parent, "--json"))["method"] == "draft_kv"


def test_both_layer_maps_are_the_authors():
    for folder, sharer, receiver, rule in [
        ("qwen3+qwen2", 3, 4, layer_maps.terminal),
        ("qwen3+qwen3_deep", 6, 4, layer_maps.terminal),
        ("qwen2+qwen3_deep", 6, 3, layer_maps.depth_normalised),
    ]:
        assert load_adapter(f"{ROOT}/c2c/{folder}_Fuser").config.layer_map == rule(receiver, sharer)


def test_unused_settings_may_be_absent(fuser):
    edit_json(fuser / "config.json", lambda config: config.update(model={}))
    for path in fuser.glob("final/projector_?.pt"):
        edit_pickle(path, lambda tensors: tensors.pop("gate_temperature"))
        edit_json(path.with_suffix(".json"), lambda c: c["init_args"].pop("num_layers"))
    assert same_tensors(load_adapter(str(fuser / "final")), load_adapter(str(FUSER)))


def test_only_listed_layers_and_first_pairs_count(fuser):
    (fuser / "final/projector_config.json").write_text('{"0": {"1": {"2": [[4, 1], [0, 0]]}}}')
    loaded, whole = load_adapter(str(fuser)), load_adapter(str(FUSER))
    assert loaded.config.layer_map == {2: 4}
    assert same_tensors(loaded, whole.select([2, 3]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.pop("key_in.bias"), "lacks tensors: key_in.bias"),
        (lambda t: t.update(stray=torch.ones(1)), "unexpected tensors: stray"),
        (lambda t: t.update({"key_in.bias": torch.ones(3)}), r"shape \[3\], not \[32\]"),
        (lambda t: t["key_in.bias"][3:4].fill_(torch.nan), "NaN"),
        (lambda t: t.update(key_gate_logit=1.0), "not a floating-point tensor"),
    ],
)
def test_a_fusers_tensors_are_strict(fuser, change, reason):
    edit_pickle(fuser / "final/projector_2.pt", change)
    with pytest.raises(InputError, match=reason):
        load_adapter(str(fuser))


def test_other_projector_classes_are_refused(fuser):
    edit_json(fuser / "final/projector_1.json", lambda c: c.update({"class": "AllInOneProjector"}))
    with pytest.raises(InputError, match=r"projector_1\.json: class"):
        load_adapter(str(fuser))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda c: c.pop("layer_mapping"), "layer_mapping: Field required"),
        (lambda c: c["layer_mapping"].update({7: 0}), r"lacks tensors: projectors\.7"),
        (lambda c: c["communication_state"]["gate_logits"].popitem(), "gates .* lacks"),
    ],
)
def test_a_bridges_tensors_are_strict(tmp_path, change, reason):
    edit_pickle(path := shutil.copy(BRIDGE, tmp_path), change)
    with pytest.raises(InputError, match=reason):
        load_adapter(path)


def test_our_format_is_strict(ours):
    weights = ours / "adapter_model.safetensors"
    save_file({"weight": load_file(weights)["weight"].clone()}, weights)
    with pytest.raises(InputError, match="lacks tensors: gate_logit"):
        load_adapter(str(ours))
    weights.write_bytes(b"half a download")
    with pytest.raises(InputError, match="header"):
        load_adapter(str(ours))
    edit_json(ours / "adapter_config.json", lambda config: config.update(format_version=2))
    with pytest.raises(InputError, match="format_version"):
        load_adapter(str(ours))


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"layer_mapping": Payload()}, tmp_path / "best.pt")
    with pytest.raises(InputError, match="unsafe to load"):
        load_adapter(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_mismatch_names_both_shapes():
    with pytest.raises(InputError, match=r"1 KV heads of 32 .* has 3 layers, 2 KV heads of 32"):
        check_fit(load_adapter(str(FUSER)), model("qwen2"), model("qwen3"))
    with pytest.raises(InputError, match=r"uses its layer 4, but .*gemma3 has 4 layers"):
        check_fit(load_adapter(str(FUSER)), model("gemma3"), model("qwen3"))


def test_entries_that_cannot_work_are_refused():
    entry = entry_for(CASES["aligned_first"])
    (adapter,) = entry["adapters"]
    with pytest.raises(InputError, match="needs an alignment"):
        make_service([entry | {"adapters": [adapter | {"alignment": "none"}]}])
    with pytest.raises(InputError, match="without token alignment"):
        make_service([entry | {"adapters": [adapter, adapter]}])


@pytest.mark.parametrize(
    ("reference", "source", "revision"),
    [
        ("lab/zoo/c2c/qwen3+llama_Fuser@v1", FUSER, "v1"),
        ("lab/zoo/c2c/qwen3+llama_Fuser/final", FUSER, None),
        ("lab/zoo/draft_kv/qwen3_to_qwen2", BRIDGE, None),
        ("lab/zoo/draft_kv/qwen3_to_qwen2/best.pt@refs/pr/1", BRIDGE, "refs/pr/1"),
    ],
)
def test_the_hub_is_asked_for_one_adapter(tmp_path, monkeypatch, reference, source, revision):
    asked = []

    def download(repo, revision, allow_patterns):
        asked.append((repo, revision))
        for path in filter(lambda path: path.is_file(), ROOT.rglob("*")):
            name = path.relative_to(ROOT)
            if any(fnmatch.fnmatch(name.as_posix(), pattern) for pattern in allow_patterns):
                assert path.is_relative_to(source)
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / name)
        return str(tmp_path)

    monkeypatch.setattr(load, "snapshot_download", download)
    fetched, local = load_adapter(reference), load_adapter(str(source))
    assert asked == [("lab/zoo", revision)]
    assert fetched.config == local.config and same_tensors(fetched, local)


@pytest.mark.parametrize("reference", ["nothing", "./no/such/folder", "a/b/../c"])
def test_a_missing_adapter_is_named(reference):
    with pytest.raises(InputError, match="is not a path or a bundled adapter"):
        load_adapter(reference)
