"""`kvmeld inspect` and `kvmeld convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvmeld.cli import options
from kvmeld_adapters.config import Alignment
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.references import short_name


def inspect(
    adapter: options.Adapter,
    json: Annotated[bool, Option("--json", help="Print its config as JSON.")] = False,
) -> None:
    """Check an adapter's files, and describe it. Its models are not needed."""
    from kvmeld_adapters.checkpoints.card import describe
    from kvmeld_adapters.checkpoints.load import load_adapter

    loaded = load_adapter(adapter)
    if json:
        print(loaded.config.model_dump_json(indent=2))
        return
    facts = describe(loaded)
    for name, value in facts.items():
        print(f"{name:<{max(map(len, facts))}}  {value}")


def convert(
    adapter: options.Adapter,
    out: Annotated[Path, Argument(help="The new folder.")],
    sharer: options.Model = None,
    receiver: options.Model = None,
    alignment: Annotated[Alignment | None, Option(help="A fuser's token alignment.")] = None,
) -> None:
    """Save an adapter in kvmeld's format. The options replace what it records."""
    from kvmeld_adapters.checkpoints import layout, native
    from kvmeld_adapters.checkpoints.card import make_card, provenance_of
    from kvmeld_adapters.checkpoints.load import load_for_pair, locate
    from kvmeld_adapters.checkpoints.trained_rows import read_trained_rows, write_trained_rows

    native.require_vacant(out)
    loaded = load_for_pair(adapter, sharer, receiver)
    changes: dict[str, object] = {"alignment": alignment} if alignment else {}
    if alignment and loaded.config.method != "c2c":
        raise InputError("--alignment is for fusers, and this adapter is a bridge")
    for role, reference in (("sharer", sharer), ("receiver", receiver)):
        if reference:
            changes[role] = getattr(loaded.config, role).renamed(reference)
    loaded.config = loaded.config.model_copy(update=changes)  # type: ignore[assignment]
    source = locate(adapter)
    provenance = provenance_of(source / layout.CARD)
    provenance = provenance or f"## Source\n\nConverted from `{short_name(adapter)}`."
    with native.writing(loaded, make_card(loaded, provenance), out) as staged:
        write_trained_rows(staged, read_trained_rows(source))
    print(f"Saved {out}")
