"""Writing files so that a crash loses nothing."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from kvmeld_adapters.errors import InputError


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Report a failed write, as on a full disk, as an `OSError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write under. The file takes the place of `path` only once it is whole."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with naming_write_errors(path):
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def claim_folder(folder: Path, run: dict[str, Any], names: Sequence[str] = ("*",)) -> IO[str]:
    """Take a folder for the work that `run` describes, new or begun, until the file is closed.

    `names` matches what that work may replace or remove.
    """
    manifest, text = folder / "run.json", json.dumps(run, indent=2)
    if not manifest.exists():
        if taken := [p for name in names for p in folder.glob(name) if p.suffix != ".partial"]:
            raise InputError(f"{taken[0]} is in the way: remove it, or choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(manifest) as partial:
            partial.write_text(text, encoding="utf-8")
    with ExitStack() as unless_claimed:
        file = unless_claimed.enter_context(manifest.open(encoding="utf-8"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another run is working in {folder}") from error
        try:
            earlier = dict(json.load(file))
        except (ValueError, TypeError) as error:
            raise InputError(f"{manifest} is not kvmeld's: choose another --out") from error
        if changed := [k for k, value in json.loads(text).items() if value != earlier.get(k)]:
            raise InputError(
                f"{folder} holds a run with other settings ({', '.join(changed)}): "
                "repeat its command to finish it, remove the folder, or choose another --out"
            )
        unless_claimed.pop_all()
    return file
