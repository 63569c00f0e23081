import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvmeld.api import server
from kvmeld.cli.main import app
from kvmeld.settings import load_settings
from kvmeld_adapters.errors import InputError

FILE = """
port: 1
max_running: 1
max_waiting: 1
eager: true
models:
  - name: tutor
    adapters:
      - path: beside
        sharer: lab/sharer
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "beside").mkdir()
    (tmp_path / "kvmeld.yaml").write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "kvmeld.yaml"


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    served = []
    monkeypatch.setattr(server, "serve", served.append)
    variables = {"KVMELD_PORT": "2", "KVMELD_MAX_RUNNING": "2", "KVMELD_KV_CACHE_MEMORY": "2GiB"}
    flags = ["serve", "--config", str(config), "--port", "3", "--sharer", "lab/other"]
    CliRunner().invoke(app, flags, env=variables, catch_exceptions=False)
    (settings,) = served
    assert (settings.port, settings.max_running, settings.max_waiting) == (3, 2, 1)
    assert (settings.kv_cache_memory, settings.eager) == (2**31, True)
    (adapter,) = settings.models[0].adapters
    assert (adapter.path, adapter.sharer) == (str(config.parent / "beside"), "lab/other")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({}, "smollm2"),
        ({"adapter": "lab/zoo/a+b_Fuser@v2"}, "a+b_Fuser"),
        ({"adapter": "runs/mine/best.pt"}, "mine"),
        ({"name": "tutor"}, "tutor"),
    ],
)
def test_the_served_name(flags, name):
    assert [entry.name for entry in load_settings(None, **flags).models] == [name]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("prot: 1", "prot: Extra inputs"),
        ("port: [", "line 1"),
        ("- a", "must hold a mapping"),
        ("kv_cache_memory: lots", "kv_cache_memory"),
        ("models: [&a {name: a, adapters: [{path: p}]}, *a]", "more than one model is named a"),
    ],
)
def test_a_bad_file_is_explained(config, text, reason):
    config.write_text(text)
    with pytest.raises(InputError, match=reason):
        load_settings(config)


def test_a_public_address_needs_a_key():
    with pytest.raises(InputError, match="give --api-key"):
        server.serve(load_settings(None, host="0.0.0.0"))


def test_the_http_process_imports_no_model_code():
    code = "import sys, kvmeld.cli.main, kvmeld.api.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
