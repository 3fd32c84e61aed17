"""A folder that holds a sweep's results as they arrive.

Its subfolder `runs` has `experiment.json` and the chunks. No file is ever changed: each is written
aside and then renamed, so readers and other sweeps need no lock. A chunk's name gives the attempt
that wrote it, that attempt's number of seeds, and a checksum that covers the experiment too.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jaxlib
import numpy as np

import dfpd_jax
from dfpd_jax.core.memory import bytes_of
from dfpd_jax.sweeps.chunks import Chunk, Gaps, decode, encode
from dfpd_jax.sweeps.keeping import KEEPERS, Outline

if TYPE_CHECKING:
    import xarray

_FORMAT = 1
_RUNS, _DESCRIPTION = "runs", "experiment.json"
_CHUNK = re.compile(r"(?P<stem>(?P<attempt>\d+)-\w+-(?P<seeds>\d+)seeds)-(?P<checksum>\w+)\.npz")
_SAVE_SECONDS = 3.0
_MOST_UNSAVED_BYTES = 64 << 20

type _Description = dict[str, Any]
"""The contents of `experiment.json`."""

# What each entry of a description stands for, in the words of a refusal.
_DIFFERENCES = {
    "key": "key",
    "precision": "precision",
    "keep": "value of keep",
    "grid": "grid",
    "outline": "set of results or labels",
    "trace": "experiment: its code, or a constant that it captures, has changed",
}


def open_sweep(store: str | os.PathLike[str]) -> "xarray.Dataset":
    """Reads what a sweep has saved, whether it has finished, was stopped or is still running.

    Args:
        store: The folder that `sweep` was given.

    Returns:
        The dataset of `sweep`, for the most seeds that the folder was asked for. Missing runs
        are NaN and not "converged", and a coordinate "finished" marks the others.
        Means are over the runs so far, which "seeds" counts. The attributes hold the key's data,
        the precision, and the versions that began the store.

    Raises:
        ValueError: If the folder holds no sweep, or one of a later format.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = dfpd.sweep(jax.random.key(0), lambda key, x: -x, {"x": [2.0]}, store=folder)
        ...     dfpd.open_sweep(folder).value.item()
        -2.0
    """
    saved = Store(as_folder(store))
    experiment = saved.description["experiment"]
    outline = Outline(**experiment["outline"])
    seeds = max((int(name["seeds"]) for name in saved.names), default=1)
    results = KEEPERS[outline.keep](outline, seeds)
    for chunk in saved.read(Gaps(outline.cells, seeds)):
        results.add(chunk)
    origin = {name: experiment[name] for name in ("key", "precision")}
    return results.dataset(marked=True).assign_attrs(origin | saved.description["versions"])


def as_folder(store: str | os.PathLike[str]) -> Path:
    """The path of a store, in which `~` is the user's home."""
    if not isinstance(store, str | os.PathLike) or store == "":
        raise ValueError(f"store must be the path of a folder, but got {store!r}.")
    return Path(os.path.expanduser(store))


class Store:
    """A sweep's folder, as it was when this was made.

    Attributes:
        description: The contents of `experiment.json`.
        names: The chunks' names, in parts, with the earliest attempt's first.
    """

    def __init__(self, folder: Path) -> None:
        """Opens a folder that holds a sweep."""
        self._runs = folder / _RUNS
        path = self._runs / _DESCRIPTION
        if not path.is_file():
            raise ValueError(f"{folder} holds no sweep: there is no {path}.")
        try:
            self.description = json.loads(path.read_bytes())
            version = self.description["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or is not a sweep's: {error!r}.") from None
        if version != _FORMAT:
            raise ValueError(f"{folder} has format {version}, which needs a newer dfpd_jax.")
        self._salt = hashlib.sha256(json.dumps(self.description["experiment"]).encode())
        self.names = list(filter(None, map(_CHUNK.fullmatch, sorted(os.listdir(self._runs)))))

    def read(self, gaps: Gaps) -> Iterator[Chunk]:
        """The saved rows that fill `gaps`.

        Earlier attempts come first, so a later one, which computed what they lack, fits exactly.
        """
        for name in self.names:
            path = self._runs / name[0]
            try:
                data = path.read_bytes()
            except FileNotFoundError:  # Another sweep has set it aside.
                continue
            if self._checksum(name["stem"], data) == name["checksum"]:
                yield gaps.fill(decode(data))
            else:
                self._report_damage(path)

    def _report_damage(self, path: Path) -> None:
        message = f"{path} is damaged, so its runs count as missing. A sweep computes them again."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _checksum(self, stem: str, data: bytes) -> str:
        checksum = self._salt.copy()
        checksum.update(stem.encode())
        checksum.update(data)
        return checksum.hexdigest()[:32]


class Writer(Store):
    """One attempt to complete a store."""

    def __init__(self, folder: Path, experiment: dict[str, object], seeds: int) -> None:
        """Begins a store, or opens one that was begun for the same `experiment`."""
        versions = {f"{x.__name__}_version": x.__version__ for x in (jax, jaxlib, np)}
        versions["dfpd_version"] = dfpd_jax.__version__
        description = {"format": _FORMAT, "versions": versions, "experiment": experiment}
        if not (folder / _RUNS).exists():
            _begin(folder, description)
        super().__init__(folder)
        _require_same(folder, self.description, description)
        attempt = 1 + max((int(name["attempt"]) for name in self.names), default=0)
        self._stem = f"{attempt:06d}-{secrets.token_hex(4)}-{seeds}seeds"
        self._unsaved: list[Chunk] = []
        self._bytes, self._saved_at = 0, -np.inf
        self._lock = threading.RLock()
        self._alarm: threading.Timer | None = None

    def add(self, chunk: Chunk) -> None:
        """Takes a chunk. The first is saved at once, and later ones within a few seconds."""
        with self._lock:
            self._unsaved.append(chunk)
            self._bytes += bytes_of(chunk)
            wait = self._saved_at + _SAVE_SECONDS - time.monotonic()
            if wait <= 0 or self._bytes > _MOST_UNSAVED_BYTES:
                self.save()
            elif self._alarm is None:
                # The cores finish their chunks together, and the next ones may take hours.
                self._alarm = threading.Timer(wait, self._try_to_save)
                self._alarm.daemon = True
                self._alarm.start()

    def save(self) -> None:
        """Writes the chunks that are not yet saved, as one file."""
        with self._lock:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = None
            if self._unsaved:
                self._put(encode(self._unsaved))
                self._unsaved, self._bytes, self._saved_at = [], 0, time.monotonic()

    def _try_to_save(self) -> None:
        # The chunks stay unsaved, so the sweep's own thread tries again, and raises.
        with contextlib.suppress(OSError):
            self.save()

    def _put(self, data: bytes) -> None:
        path = self._runs / f"{self._stem}-{self._checksum(self._stem, data)}.npz"
        aside = path.with_suffix(".partial")
        try:
            _write(aside, data)
            aside.replace(path)
        except OSError as error:
            error.add_note(f"What {self._runs.parent} held is intact. Sweep again to resume.")
            raise
        finally:
            aside.unlink(missing_ok=True)

    def _report_damage(self, path: Path) -> None:
        super()._report_damage(path)
        with contextlib.suppress(FileNotFoundError):
            path.replace(path.with_suffix(".damaged"))


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _begin(folder: Path, description: _Description) -> None:
    """A folder cannot be renamed onto one that has files, so of two sweeps only one begins it."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but store must be a folder.")
    aside = folder / f"{secrets.token_hex(4)}.partial"
    aside.mkdir(parents=True)
    try:
        _write(aside / _DESCRIPTION, json.dumps(description, indent=1).encode())
        aside.rename(folder / _RUNS)
    except OSError:
        if not (folder / _RUNS).exists():
            raise
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _require_same(folder: Path, old: _Description, new: _Description) -> None:
    for entry, what in _DIFFERENCES.items():
        if json.dumps(old["experiment"][entry]) == json.dumps(new["experiment"][entry]):
            continue
        changed = [
            f"{name} {x}" for name, x in old["versions"].items() if new["versions"][name] != x
        ]
        if entry == "trace" and changed:
            raise ValueError(
                f"{folder} was begun with {', '.join(changed)}. The experiment now computes by "
                "other steps, which may be due to the versions or to a change of yours. To add to "
                "the folder, install those versions. dfpd.open_sweep reads it as it is."
            )
        raise ValueError(
            f"{folder} holds a sweep with a different {what}. Choose another folder. "
            "dfpd.open_sweep reads this one as it is."
        )
