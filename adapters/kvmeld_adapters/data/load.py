"""A dataset's rows, with a count of those that cannot be used."""

import logging
from collections import Counter
from itertools import islice

from kvmeld_adapters.data.row import Row
from kvmeld_adapters.data.shapes import UnusableError, to_row, unpack
from kvmeld_adapters.data.sources import read_records
from kvmeld_adapters.errors import InputError

log = logging.getLogger(__name__)


def load_rows(reference: str, limit: int | None = None) -> list[Row]:
    """Read the first `limit` records of a file, or of `owner/name[:config][:split]` on the Hub."""
    rows: list[Row] = []
    unusable: Counter[str] = Counter()
    for place, value in islice(read_records(reference), limit):
        try:
            for record in unpack(value):
                try:
                    rows.append(to_row(record))
                except UnusableError as reason:
                    unusable[str(reason)] += 1
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
    passed = "".join(f"; passed over {count} with {why}" for why, count in unusable.items())
    if not rows:
        raise InputError(f"{reference} has no usable rows{passed}")
    log.info("%s: %d rows%s", reference, len(rows), passed)
    return rows
