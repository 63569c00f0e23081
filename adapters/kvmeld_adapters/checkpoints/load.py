"""From what a user types as ADAPTER to a module, whatever its place and format."""

import glob
import re
from pathlib import Path

from huggingface_hub import snapshot_download
from pydantic import ValidationError
from safetensors import SafetensorError

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.c2c.latent import LatentSpace
from kvmeld_adapters.checkpoints import c2c_authors, draft_kv_authors, layout, native
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError, explain
from kvmeld_adapters.references import BUNDLED

_HUB = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<inside>[^@]*))?(?:@(?P<revision>.+))?")
_FILES = [layout.CONFIG, layout.WEIGHTS, layout.CARD, draft_kv_authors.BEST, "projector_*"]
_FILES += ["config.json", "final/projector_*", layout.AUDIT, layout.TRAINED_ROWS]


def locate(reference: str) -> Path:
    """A local path wins over a bundled name, and that over the Hub."""
    bundled = {path.name: path for path in BUNDLED.iterdir()}
    if (path := Path(reference).expanduser()).exists():
        return path.resolve()
    if reference in bundled:
        return bundled[reference]
    missing = f"{reference} is not a path or a bundled adapter ({', '.join(sorted(bundled))})"
    if not (match := _HUB.fullmatch(reference)) or ".." in path.parts:
        raise InputError(f"{missing}, nor of the form owner/repo[/subfolder][@revision]")
    inside = Path(match["inside"] or "")
    escaped = Path(glob.escape(str(inside)))
    wanted = [escaped, escaped.parent / "config.json", *(escaped / name for name in _FILES)]
    try:
        snapshot = snapshot_download(
            match["repo"], revision=match["revision"], allow_patterns=[p.as_posix() for p in wanted]
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{missing}, and the Hugging Face Hub did not give it: {error}") from error
    return Path(snapshot) / inside


def load_adapter(reference: str) -> native.Adapter:
    path = locate(reference)
    try:
        return _read(path).requires_grad_(False)
    except ValidationError as error:
        raise InputError(f"adapter {reference}: {explain(error)}") from error
    except (InputError, OSError, UnicodeError, SafetensorError) as error:
        raise InputError(f"adapter {reference}: {error}") from error


def load_for_pair(reference: str, sharer: str | None, receiver: str | None) -> Bridge | Fuser:
    """The models' names matter only to a latent space, which holds several pairs."""
    adapter = load_adapter(reference)
    return adapter.pair(sharer, receiver) if isinstance(adapter, LatentSpace) else adapter


def _read(path: Path) -> native.Adapter:
    if path.is_file():
        return draft_kv_authors.read(path)
    if (path / layout.CONFIG).exists():
        return native.read(path)
    for folder in (path / "final", path):
        if (folder / c2c_authors.LAYER_MAP).exists():
            return c2c_authors.read(folder)
    if (path / draft_kv_authors.BEST).exists():
        return draft_kv_authors.read(path / draft_kv_authors.BEST)
    raise InputError(
        f"found none of {layout.CONFIG}, final/{c2c_authors.LAYER_MAP} and {draft_kv_authors.BEST}"
    )
