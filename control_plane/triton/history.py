"""`history.json`: the configs that were applied to each model, and a record of every change."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from control_plane.errors import BadInput, HeadwayError
from control_plane.files import write_atomically
from control_plane.triton.configs import ModelConfig, parameter, parse_config
from control_plane.triton.provenance import APPLIED_PARAMETER, fingerprint
from control_plane.triton.repository import Repository

FORMAT = 1
FILE = "history.json"
MAX_ENTRIES, MAX_RELEASES = 1000, 20
Kind = Literal["apply", "rollback", "restore", "feedback", "replan"]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    """The config of a model, after those of the models that it calls."""

    name: str
    configs: dict[str, str]
    # Its configs bear this as a parameter. It is empty for what was loaded before the first apply.
    identity: str = ""

    def parsed(self) -> dict[str, ModelConfig]:
        return {model: parse_config(text, f"the config of '{model}'") for model, text in self.configs.items()}


@dataclass(frozen=True)
class Entry:
    model: str
    kind: Kind
    outcome: str
    summary: str
    reason: str
    at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    identity: str = field(default_factory=lambda: secrets.token_hex(4))
    changed: str = ""  # the settings that an apply or a rollback changed, or would have


@dataclass
class _Document:
    format: int = FORMAT
    # Counts the changes to `releases`, so that gateways can tell whose are newer.
    revision: int = 0
    releases: dict[str, list[Release]] = field(default_factory=dict)  # the last is active
    # By model, a fingerprint of what `serve` would have loaded by itself when it was last changed.
    on_disk: dict[str, str] = field(default_factory=dict)
    recommended: dict[str, Release] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)


_ADAPTER = TypeAdapter(_Document)


class History:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self.on_entry: Callable[[Entry], None] = lambda _: None
        self.error = ""  # of the last save
        self._document = self._read()
        # Saving waits for the disk, which requests must not.
        self._writer, self._saving = ThreadPoolExecutor(1), threading.Lock()

    @property
    def revision(self) -> int:
        return self._document.revision

    @property
    def entries(self) -> list[Entry]:
        return self._document.entries

    @property
    def recommended(self) -> dict[str, Release]:
        return self._document.recommended

    @property
    def active(self) -> dict[str, Release]:
        return {model: releases[-1] for model, releases in self._document.releases.items() if releases}

    def releases(self, model: str) -> list[Release]:
        return self._document.releases.get(model, [])

    def set_releases(self, model: str, releases: list[Release], on_disk: str) -> None:
        """Blocks. If it cannot be saved it raises and changes nothing, since a restart would undo it."""
        with self._saving:
            document = self._document
            every = document.releases | {model: releases[-MAX_RELEASES:]}
            changed = replace(
                document,
                revision=document.revision + 1,
                releases=_spread(every, releases[-1]) if releases else every,
                on_disk=document.on_disk | {model: on_disk},
            )
            self._write(changed)
            document.releases, document.on_disk = changed.releases, changed.on_disk
            document.revision = changed.revision

    def flush(self) -> None:
        """Waits until what has been recorded is saved, if it can be."""
        self._writer.submit(lambda: None).result()

    def record(self, entry: Entry) -> Entry:
        self._document.entries = [*self.entries, entry][-MAX_ENTRIES:]
        _log.info("%s: %s: %s (%s)", entry.model, entry.summary, entry.outcome, entry.reason)
        self.on_entry(entry)
        self._writer.submit(self._save_if_possible)
        return entry

    def drop_superseded(self, repository: Repository, config_name: str) -> None:
        """A newer tune, or a start with another SLA, is the later word."""
        for model in self.active:
            self.drop_if_superseded(model, fingerprint_on_disk(repository, model, config_name))

    def drop_if_superseded(self, model: str, on_disk: str) -> bool:
        """An empty fingerprint is of a gateway without a repository, which cannot tell."""
        if not on_disk or self._document.on_disk.get(model, "") in ("", on_disk):
            return False
        release, self._document.releases[model] = self.active[model], []
        self._document.revision += 1
        reason = "the gateway was started with another config, or its file has changed"
        self.record(Entry(model, "restore", "superseded", release.name, reason))
        return True

    def dump(self) -> bytes:
        return _ADAPTER.dump_json(self._document, indent=1)

    def merge(self, dumped: bytes) -> None:
        """Takes in another gateway's, whose revision is higher."""
        other = _ADAPTER.validate_json(dumped)
        entries = {entry.identity: entry for entry in (*self.entries, *other.entries)}
        other.entries = sorted(entries.values(), key=lambda entry: entry.at)[-MAX_ENTRIES:]
        other.recommended, self._document = self.recommended, other
        self._writer.submit(self._save_if_possible)

    def _write(self, document: _Document) -> None:
        try:
            write_atomically(self.path, _ADAPTER.dump_json(document, indent=1).decode())
            self.error = ""
        except OSError as error:
            self.error = f"cannot write {self.path}: {error.strerror}; choose a folder with --state"
            _log.warning("%s", self.error)
            raise HeadwayError(self.error) from None

    def _save_if_possible(self) -> None:
        with contextlib.suppress(HeadwayError), self._saving:
            self._write(self._document)

    def _read(self) -> _Document:
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return _Document()
        try:
            if TypeAdapter(dict[str, object]).validate_json(content).get("format") != FORMAT:
                raise HeadwayError(f"{self.path} is not of format {FORMAT}: upgrade Headway, or move it away")
            document = _ADAPTER.validate_json(content)
            for model, releases in document.releases.items():
                if not all(model in release.parsed() for release in releases):
                    raise ValueError
            return document
        except (ValueError, BadInput):
            raise HeadwayError(
                f"{self.path} is damaged: restore it, or move it away to start from the configs on disk"
            ) from None


def _spread(every: dict[str, list[Release]], latest: Release) -> dict[str, list[Release]]:
    """An encoder can be in its own release and in its caller's, and a restart loads both."""
    spread = dict(every)
    for model, releases in every.items():
        for active in releases[-1:]:
            configs = {name: latest.configs.get(name, text) for name, text in active.configs.items()}
            if configs != active.configs:
                name = latest.name if model in latest.configs else active.name
                identity = parameter(parse_config(configs[model], model), APPLIED_PARAMETER)
                spread[model] = [*releases[:-1], Release(name, configs, identity)]
    return spread


def fingerprint_on_disk(repository: Repository, model: str, config_name: str) -> str:
    return fingerprint(repository.config(model, config_name))
