"""Records from a file or the Hub, each with the place to name if it is bad."""

import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from kvmeld_adapters.data.record import JSON_DECODER
from kvmeld_adapters.data.sheets import read_sheet
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.references import split_revision

Records = Iterator[tuple[str, Any]]

_HUB = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^:]*))?(?::(?P<split>[^:]+))?")
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_records(reference: str) -> Records:
    path = Path(reference).expanduser()
    zipped = path.suffix.lower() == ".gz"
    suffix = Path(path.stem if zipped else path.name).suffix.lower()
    if not path.exists() and suffix not in _FORMATS:
        yield from _hub(reference)
        return
    if suffix not in _FORMATS:
        raise InputError(f"{path}: a data file's name must end in {', '.join(_FORMATS)} (and .gz)")
    opener: Any = gzip.open if zipped else open
    try:
        if suffix == ".parquet":
            with opener(path, "rb") as file:
                yield from _parquet(path, file)
        else:
            with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
                yield from (read_sheet if suffix in (".csv", ".tsv") else _json)(path, file)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8: save it in that encoding ({error})") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _json(path: Path, file: IO[str]) -> Records:
    """One object a line, an array of them, or objects that span lines."""
    number, text = next(((n, line) for n, line in enumerate(file, 1) if line.strip()), (1, ""))
    by_line = text.lstrip().startswith("{") and text.rstrip().endswith("}")
    pieces = enumerate(chain([text], file), number) if by_line else [(number, text + file.read())]
    for first_line, piece in pieces:
        body = piece.rstrip()
        array = not by_line and body.lstrip().startswith("[")
        cursor = body.index("[") + 1 if array else 0
        if array and not body.endswith("]"):
            raise InputError(f"{path} is cut short: its array never closes")
        line, counted = first_line, 0
        while (cursor := _skip(body, cursor)) < len(body) - array:
            line, counted = line + body.count("\n", counted, cursor), cursor
            try:
                value, cursor = JSON_DECODER.raw_decode(body, cursor)
            except (ValueError, RecursionError) as error:
                line = first_line + getattr(error, "lineno", line - first_line + 1) - 1
                reason = getattr(error, "msg", error)
                raise InputError(f"{path}, line {line}: invalid JSON: {reason}") from error
            yield f"{path}, line {line}", value


def _skip(text: str, cursor: int) -> int:
    gap = _BETWEEN_VALUES.match(text, cursor)
    assert gap
    return gap.end()


def _parquet(path: Path, file: IO[bytes]) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(file).iter_batches(1024)
        for number, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield f"{path}, row {number}", record
    except ArrowException as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _hub(reference: str) -> Records:
    name, revision = split_revision(reference)
    if not (match := _HUB.fullmatch(name)):
        raise InputError(
            f"{reference} is neither a file nor owner/name[:config][:split][@revision]"
        )
    from datasets import get_dataset_config_names, load_dataset

    repo, split, configs = match["repo"], match["split"] or "train", [match["config"] or None]
    try:
        if match["config"] == "*":
            configs = get_dataset_config_names(repo, revision=revision)
        for config in configs:
            rows = load_dataset(repo, config, split=split, revision=revision, streaming=True)
            for number, record in enumerate(rows, 1):
                yield f"{reference.replace('*', config or '')}, row {number}", record
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{reference} is not a file, and the Hugging Face Hub did not give it: {error}"
        ) from error
