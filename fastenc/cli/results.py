"""The output folder of `fastenc encode`. docs/pretrained.md defines its format, which later releases must open."""

import errno
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fastenc.cli.inputs import Entry
from fastenc.errors import InputError

FORMAT, MANIFEST = 1, "fastenc.json"
# A stamp follows the array in each file, so that a result and its record are replaced together.
_MAGIC, _DIGEST = b"FASTENC" + bytes([FORMAT]), 16
_STAMP = 3 * _DIGEST + len(_MAGIC)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).digest()[:_DIGEST]


@contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    partial = os.path.join(os.path.dirname(path), f".fastenc-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


class DiskFull(InputError):
    """Every later write would fail too."""


class Results:
    """A folder that holds one kind of result of one model. Any thread or process may use it."""

    def __init__(self, folder: str, model: str, output: str, notes: dict[str, Any], overwrite: bool) -> None:
        self._root, self._model, self._overwrite = os.path.realpath(folder), _digest(model, output), overwrite
        self._inside = lru_cache(1024)(self._stays_inside)
        path = os.path.join(folder, MANIFEST)
        try:
            os.makedirs(folder, exist_ok=True)
            with os.scandir(folder) as items:  # A run that wrote nothing has no claim to the folder.
                unused = all(item.name == MANIFEST for item in items)
            if unused or not os.path.lexists(path):
                manifest = {"format": FORMAT, "model": model, "output": output} | notes
                with _replacing(path) as file:
                    file.write(json.dumps(manifest, indent=1).encode() + b"\n")
            with open(path, "rb") as file:
                found = json.load(file)
            version, owner = found["format"], (found.get("model"), found.get("output"))
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}; expected a folder to write to") from error
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path}: is damaged; expected the file as written, or none") from error
        if version != FORMAT:
            raise InputError(f"{path}: has format {version}; expected {FORMAT}, which this release reads")
        if owner != (model, output):
            which = "another model" if owner[0] != model else "this model"
            raise InputError(
                f"{folder}: holds the {owner[1]} of {which} ({found.get('source')}, {found.get('dtype')}); "
                "expected a new folder for different results"
            )

    def _stays_inside(self, folder: str) -> bool:
        return os.path.commonpath((self._root, os.path.realpath(folder))) == self._root

    def _path(self, entry: Entry) -> str:
        path = os.path.join(self._root, f"{entry.name}.npy")
        if not self._inside(os.path.dirname(path)):
            raise InputError(f"{path}: leads outside the output folder; expected no link on the way")
        return path

    def claim(self, entry: Entry) -> bytes | None:
        """The stamp for a clip's result, or None if that result is there already."""
        path = self._path(entry)
        try:
            status = os.stat(entry.path)
        except OSError as error:
            raise InputError(f"{entry.path}: {error.strerror}") from error
        # The change time also shows a file that was replaced by one with its size and its modification time.
        state = _digest(entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        stamp = self._model + _digest(entry.origin) + state + _MAGIC
        try:
            with open(path, "rb", 0) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _STAMP))
                old = file.read()
        except FileNotFoundError:
            return stamp
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        if old[:_DIGEST] == self._model and old[2 * _DIGEST :] == stamp[2 * _DIGEST :]:
            return None
        # An empty file is what a power cut can leave.
        if old and old[: 2 * _DIGEST] != stamp[: 2 * _DIGEST] and not self._overwrite:
            raise InputError(f"{path}: is not this model's result for {entry.path}; --overwrite replaces it")
        return stamp

    def write(self, entry: Entry, stamp: bytes, values: NDArray[np.float32]) -> None:
        path = self._path(entry)
        try:
            if "/" in entry.name:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with _replacing(path) as file:
                # np.save would lose the cause of a failed write.
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
                file.write(values.reshape(-1).data)
                file.write(stamp)
        except OSError as error:
            kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
            raise kind(f"{path}: {error.strerror}") from error
