"""Entries of a cache on disk, which processes and threads may share.

A damaged entry or a full disk is never an error: the caller just builds the entry again.
"""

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
    """Reads the named members of an entry. Returns None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:  # checks each member's CRC
            return [*map(archive.read, names)]
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def write_entry(path: Path, members: Mapping[str, str | bytes]) -> None:
    """Writes an entry atomically: readers see all of it or nothing, even if this process is killed."""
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
