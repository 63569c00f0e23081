"""Frozen models' outputs on disk, within a budget. What was used longest ago makes way."""

import hashlib
import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

log = logging.getLogger(__name__)

Entry = dict[str, Tensor]

_SPARE_BYTES = 2**30  # left free on the disk, for checkpoints
_SCANS = 50  # of the folder, while the budget is filled once
_CHECKSUM_BYTES = 4


class DiskCache:
    """Several processes may share a folder. An entry that is gone or damaged is computed again.

    An entry is a safetensors file followed by its CRC-32. Entries are not synced to disk, so a
    crash of the machine can leave one that has the right size and ends in zeros.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # states give away the text they are of
        self.folder, self._opened = folder, time.time() - 1
        self._used = sum(stat.st_size for stat, _ in self._files())
        free = shutil.disk_usage(folder).free - _SPARE_BYTES
        self.budget = max(min(budget, self._used + free), 0)
        self.full, self._unseen = False, 0

    def __contains__(self, key: object) -> bool:
        try:
            os.utime(self._path(key))  # it is about to be used
        except FileNotFoundError:
            return False
        return True

    def get(self, key: object) -> Entry | None:
        try:
            stored = self._path(key).read_bytes() if key in self else b""
            content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
            return load(content) if checksum == _checksum(content) else None
        except (OSError, SafetensorError):
            return None

    def put(self, entries: Sequence[tuple[object, Entry]]) -> None:
        """Store as many as fit, in order. They appear together, as they were computed."""
        written = {}
        try:
            for key, entry in entries:
                content = save({name: tensor.cpu().contiguous() for name, tensor in entry.items()})
                content += _checksum(content)
                if self._make_room(len(content)):
                    path = self._path(key)
                    written[path] = path.with_suffix(f".{os.getpid()}.partial")
                    written[path].write_bytes(content)
                    self._used += len(content)
            for path, partial in written.items():
                partial.replace(path)
        except OSError as error:  # usually a full disk, and the run can go on without a cache
            for partial in written.values():
                partial.unlink(missing_ok=True)
            self.full, self.budget = True, 0
            log.warning(
                "Cannot write to %s, so further states are computed at every use: %s",
                self.folder,
                error,
            )

    def fetch(
        self, keys: Sequence[object], compute: Callable[[list[int]], list[Entry]]
    ) -> list[Entry]:
        """`compute` is given the indices of the keys that are missing."""
        found = {i: entry for i, key in enumerate(keys) if (entry := self.get(key)) is not None}
        if missing := [i for i in range(len(keys)) if i not in found]:
            found |= dict(zip(missing, compute(missing), strict=True))
            self.put([(keys[i], found[i]) for i in missing])
        return [found[i] for i in range(len(keys))]

    def _path(self, key: object) -> Path:
        return self.folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:40]}.state"

    def _files(self) -> list[tuple[os.stat_result, Path]]:
        files = []
        for path in self.folder.glob("[0-9a-f]" * 40 + ".*"):
            if path.suffix in (".state", ".partial"):
                with suppress(FileNotFoundError):
                    files.append((path.stat(), path))
        return files

    def _make_room(self, size: int) -> bool:
        """Entries that this run has used stay: evicting them would miss on every epoch."""
        self._unseen += size  # other processes may have written as much
        due = self._used + size > self.budget or self._unseen > self.budget / _SCANS
        if due and not self.full:
            self._unseen = 0
            files = sorted(self._files(), key=lambda file: file[0].st_mtime)
            self._used = sum(stat.st_size for stat, _ in files)
            for stat, path in files:
                if stat.st_mtime >= self._opened or self._used + size <= 0.9 * self.budget:
                    break
                path.unlink(missing_ok=True)
                self._used -= stat.st_size
            if self._used + size > self.budget:
                self.full = True
                log.warning("The cache is full, so further states are computed at every use")
        return self._used + size <= self.budget


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
