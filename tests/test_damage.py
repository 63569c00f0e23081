"""Damaged files, failed writes and workers that cannot start: each is repaired or named."""

import asyncio
import logging
import resource
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from kvmeld.cli import main as cli
from kvmeld.settings import load_settings
from kvmeld.workers.handle import Worker, WorkerStoppedError
from kvmeld_adapters.cache import DiskCache
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.files import replacing
from kvmeld_adapters.models import download_model, open_model
from kvmeld_kernels import aot

MODEL = Path(__file__).parent / "conformance/models/llama"
LARGE = {"x": torch.ones(2**19)}


def zeroed(content, start, end):
    return content[:start] + bytes(end - start) + content[end:]


@contextmanager
def full_disk():
    """Writes fail once a file reaches 1 MiB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("start", "end"), [(0.5, 1), (0.5, 0.6), (0, 1)])
def test_a_cache_entry_with_zeroed_bytes_is_computed_again(tmp_path, start, end):
    entry = {"kv": torch.ones(999).bfloat16(), "ids": torch.ones(0).long(), "s": torch.tensor(1.0)}
    cache = DiskCache(tmp_path, 10**6)
    cache.put([("a", entry)])
    (path,) = tmp_path.iterdir()
    size = path.stat().st_size
    path.write_bytes(zeroed(path.read_bytes(), int(start * size), int(end * size)))
    torch.testing.assert_close(cache.fetch("a", lambda missing: [entry]), [entry])
    torch.testing.assert_close(cache.get("a"), entry)


def test_a_full_disk_stops_the_cache_and_not_the_run(tmp_path):
    cache = DiskCache(tmp_path, 10**8)
    with full_disk():
        assert cache.fetch("a", lambda missing: [LARGE]) == [LARGE]
    assert cache.full and not any(tmp_path.iterdir())


def test_a_full_disk_is_one_line_that_names_the_file_and_keeps_the_old_one(tmp_path, monkeypatch):
    (path := tmp_path / "checkpoint.safetensors").write_text("old")

    def command(prog_name):
        with full_disk(), replacing(path) as partial:
            save_file(LARGE, partial)

    monkeypatch.setattr(cli, "app", command)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)  # which `main` replaces
    with pytest.raises(SystemExit, match=f"^error: cannot write {path}: .*File too large.*$"):
        cli.main()
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


def test_a_full_disk_in_a_background_thread_prints_no_traceback(tmp_path, monkeypatch, capsys):
    def command(prog_name):
        cli.show_logs()
        writer = threading.Thread(target=(tmp_path / "log").write_bytes, args=[bytes(2**21)])
        with full_disk():
            writer.start()
            writer.join()

    monkeypatch.setattr(cli, "app", command)
    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    for package in ("kvmeld", "kvmeld_adapters"):  # whose handlers `show_logs` replaces
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])
    cli.main()
    printed = capsys.readouterr().err
    assert "File too large" in printed and "Traceback" not in printed


def test_a_damaged_compile_cache_is_rebuilt(tmp_path, monkeypatch):
    """The compiler runs once. Later builds copy its result, to save time."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def check():
        double = aot.compile_function(lambda x: [x[0] * 2], [aot.Input(torch.long, (1,))])
        assert double([torch.tensor([4])])[0].item() == 8

    check()
    (package,) = (tmp_path / "kvmeld").iterdir()
    good, builds = package.read_bytes(), []

    def build(program, package_path, **options):
        builds.append(Path(package_path).write_bytes(good))
        return package_path

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", build)
    half, size = len(good) // 2, len(good)
    for content in (good, good[:half], zeroed(good, half, size), zeroed(good, half, half + 9999)):
        package.write_bytes(content)
        check()
        assert package.read_bytes() == good
    assert len(builds) == 3


@pytest.mark.parametrize(
    "name", ["model.safetensors", "tokenizer.json", "config.json", "generation_config.json"]
)
def test_a_truncated_model_file_is_named(tmp_path, name):
    folder = shutil.copytree(MODEL, tmp_path / "model", copy_function=shutil.copyfile)
    (folder / name).write_bytes((MODEL / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{folder / name} is damaged"):
        open_model(download_model(str(folder)))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise RuntimeError('no\\nluck')", "could not start: RuntimeError: no luck$"),
        ("import no_such_library", "could not start: .*No module named 'no_such_library'$"),
        ("import os; os._exit(3)", "exited with status 3 during start-up$"),
        ("import signal; signal.raise_signal(9)", "signal 9 .*ran out of memory$"),
    ],
)
def test_a_worker_that_cannot_start_says_why(tmp_path, monkeypatch, fault, cause):
    """A real worker process, whose PyTorch fails as it is imported."""
    (tmp_path / "torch.py").write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(WorkerStoppedError, match=cause):
        asyncio.run(Worker(load_settings(None), 0).run(print, print))


def test_the_last_line_of_a_failed_start_names_the_file_and_the_cause(tmp_path):
    (path := tmp_path / "kvmeld.yaml").write_text("port: 0\nmodels: [")
    command = [sys.executable, "-m", "kvmeld", "serve", "--config", path]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith(f"error: cannot read {path}: ") and "line 2" in line
