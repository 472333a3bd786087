"""Entries of a cache on disk, which processes and threads may share. Damage or a full disk costs time, and no more."""

import contextlib
import hashlib
import io
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path


def digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def read_entry(path: Path, *names: str) -> list[bytes] | None:
    """These members, or None if the entry is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:  # checks each member's CRC
            return [*map(archive.read, names)]
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def write_entry(path: Path, members: Mapping[str, str | bytes]) -> None:
    """Others see a whole entry or none, also if this process is killed."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content.getvalue())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
