"""Naming adapters and models. Unlike loading them, this needs no PyTorch."""

from pathlib import Path

BUNDLED = Path(__file__).parent / "bundled"
DEFAULT_ADAPTER = str(BUNDLED / "smollm2")


def split_revision(reference: str) -> tuple[str, str | None]:
    """Split `name@revision`. A local path is never split."""
    if Path(reference).expanduser().exists():
        return reference, None
    name, _, revision = reference.partition("@")
    return name, revision or None


def short_name(reference: str) -> str:
    """The name of the folder that an adapter lies in."""
    path = Path(split_revision(reference)[0]).resolve()
    return path.parent.name if path.suffix == ".pt" or path.name == "final" else path.name
