"""The records of a CSV or TSV file."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from kvmeld_adapters.data.shapes import CONVERSATION, QUESTION
from kvmeld_adapters.errors import InputError

log = logging.getLogger(__name__)

_HEADER = re.compile(  # a line in which one cell is the name of a question or conversation field
    rf"(^|[,;\t])[ \"]*({'|'.join(CONVERSATION + QUESTION)})[ \"]*([,;\t\r]|$)", re.IGNORECASE
)
# A quoted header, or a quoted cell that holds what makes pandas or Excel quote one.
_QUOTED_BY_A_WRITER = re.compile(r'\A"|[\t\r\n]"[^",\t\r\n]*([,\t\r\n][^"]*"|"")')
_MAX_TITLE_LINES = 50
_MAX_CELL_CHARS = 2**26

_Cells = Iterator[tuple[int, list[str]]]
"""Each row's cells, with the number of the line on which it starts."""


def read_sheet(path: Path, file: IO[str]) -> Iterator[tuple[str, dict[str, str]]]:
    top = list(islice(file, _MAX_TITLE_LINES))
    start = next((n for n, line in enumerate(top) if _HEADER.search(line)), 0)
    if any(line.strip() for line in top[:start]):
        log.info("%s: skipped the lines above the header, which is line %d", path, start + 1)
    csv.field_size_limit(_MAX_CELL_CHARS)
    header, lines = "".join(top[start : start + 1]), chain(top[start:], file)
    delimiter = max("\x1f\t,;", key=header.count)  # a single column has none
    if delimiter == "\t":
        rows = _tsv(path, list(lines), start + 1)
    else:
        rows = _csv(path, lines, start + 1, delimiter, spaced=f"{delimiter} " in header)
    headings = _folded(next(rows, (0, []))[1])
    names = [name or f"column {number}" for number, name in enumerate(headings, 1)]
    if twice := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{path}, line {start + 1}: two columns are named {min(twice)}")
    for line, cells in rows:
        place = f"{path}, line {line}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place}: {len(cells)} cells under {len(names)} headings: quote its text"
            )
        if not any(cell.strip() for cell in cells):
            continue
        if _folded(cells) == headings:  # as when files are concatenated
            log.info("%s: skipped a repeat of the header", place)
        else:
            yield place, dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def _folded(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip().lower() for cell in cells]


def _csv(
    path: Path, lines: Iterable[str], first: int, delimiter: str, spaced: bool = False
) -> _Cells:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A cell that starts with a quotation mark must end "
            "with one, and double those inside it"
        ) from error


def _tsv(path: Path, lines: list[str], first: int) -> _Cells:
    """Plain TSV has no quoting, but pandas and Excel quote its cells as they do in CSV."""
    plain = [(number, line.rstrip("\r\n").split("\t")) for number, line in enumerate(lines, first)]
    if not _QUOTED_BY_A_WRITER.search("".join(lines)):
        return iter(plain)
    width = len(plain[0][1])

    def are_whole_rows(some: list[tuple[int, list[str]]]) -> bool:
        return all(len(cells) == width for _, cells in some if cells != [""])

    try:
        quoted = list(_csv(path, lines, first, "\t"))
    except InputError:
        if not are_whole_rows(plain):
            raise
        return iter(plain)
    ends = [line for line, _ in quoted[1:]] + [first + len(lines)]
    for (line, _), end in zip(quoted, ends, strict=True):
        if end - line > 1 and are_whole_rows(plain[line - first : end - first]):
            raise InputError(
                f"{path}, line {line}: lines {line} to {end - 1} could be one row with a quoted "
                "cell, or separate rows with quotation marks: save the file as CSV or JSON Lines"
            )
    log.info("%s: read the quotation marks around cells as quoting, as in CSV", path)
    return iter(quoted)
