"""A dataset's rows, with a report of everything that was skipped, changed or not used."""

import logging
from collections import Counter
from itertools import islice

from kvmeld_adapters.data.record import Record, UnusableError
from kvmeld_adapters.data.row import Row
from kvmeld_adapters.data.shapes import to_row, unpack
from kvmeld_adapters.data.sources import read_records
from kvmeld_adapters.errors import InputError

log = logging.getLogger(__name__)


def load_rows(reference: str, limit: int | None = None) -> list[Row]:
    """Read the first `limit` records of a file, or of `owner/name[:config][:split]` on the Hub."""
    rows: list[Row] = []
    skipped: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    unused: dict[str, None] = {}  # in the order of their first appearance
    skipped_fields: list[str] = []
    for place, value in islice(read_records(reference), limit):
        try:
            outer = Record(value)
            for record in unpack(outer):
                try:
                    rows.append(to_row(record))
                    changed.update(record.changes)
                except UnusableError as reason:
                    skipped[str(reason)] += 1
                    skipped_fields = record.names
                    record.discard()
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
        unused |= dict.fromkeys(outer.unused())
    report = "".join(f"; skipped {count} with {why}" for why, count in skipped.items())
    if not rows:
        fields = f"; its fields are {', '.join(skipped_fields)}" if skipped_fields else ""
        raise InputError(f"{reference} has no usable rows{report}{fields}")
    report += "".join(f"; {count} with {change}" for change, count in sorted(changed.items()))
    if unused:
        report += f"; fields not used: {', '.join(unused)}"
    log.info("%s: %d rows%s", reference, len(rows), report)
    return rows
