"""Plans on disk, so that a second process need not plan. Any failure here costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from memsave_fx.ir.plan import Plan

FORMAT = 1
MAX_BYTES = 2**26
_log = logging.getLogger("memsave_fx")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _versions() -> str:
    """The package's own source stands for its version, as an edit can change any plan."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{torch.__version__} {_digest(''.join(f.read_text('utf-8') for f in files))}"


def _file(key: str) -> Path | None:
    if (folder := os.environ.get("MEMSAVE_CACHE_DIR")) is None:
        import platformdirs  # which a machine with its own folder need not have

        folder = platformdirs.user_cache_dir("memsave_fx")
    folder = folder.strip()
    name = f"plan-{_digest(_versions() + key)}.json"
    return Path(os.path.expanduser(folder), name) if folder else None


def load(key: str) -> list[Plan] | None:
    if (file := _file(key)) is None:
        return None
    try:
        header, body = file.read_text("utf-8").splitlines()[1:3]
        if header != _header(file, body):
            raise ValueError("it is damaged, or of another format")
        plans = [Plan.from_json(row) for row in json.loads(body.removeprefix('"plans": '))]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        _log.info("Ignored the stored plan %s: %s", file, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(file)  # so that it counts as used
    return plans


def _header(file: Path, body: str) -> str:
    return f'"format": {FORMAT}, "sha256": "{_digest(file.name + body)}",'


def store(key: str, plans: Sequence[Plan]) -> None:
    if (file := _file(key)) is None:
        return
    body = f'"plans": {json.dumps(plans, separators=(",", ":"))}'
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Under another name first, so that no other rank can read half a file.
        handle, partial = tempfile.mkstemp(".tmp", "plan-", file.parent)
        with open(handle, "w", encoding="utf-8") as stream:
            stream.write(f"{{\n{_header(file, body)}\n{body}\n}}\n")
        os.replace(partial, file)
        _trim(file.parent)
    except OSError as error:
        _log.info("Could not store a plan in %s: %s", file.parent, error)


def _trim(folder: Path) -> None:
    """Deletes the plans that were used longest ago. The folder may hold the user's files too."""
    files = []
    for file in (*folder.glob(f"plan-{'?' * 64}.json"), *folder.glob(f"plan-{'?' * 8}.tmp")):
        with contextlib.suppress(FileNotFoundError):  # another rank may be at work here
            files.append((file.stat(), file))
    total = 0
    for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime):
        total += max(status.st_size, 4096)
        if total > MAX_BYTES:
            file.unlink(missing_ok=True)
