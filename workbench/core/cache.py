"""Entries of a cache on disk, which processes and threads may share.

A damaged entry or a full disk is never an error: the caller just builds the entry again. A folder
keeps to `WORKBENCH_CACHE_MB` by dropping the entries that have gone unused for longest.
"""

import contextlib
import hashlib
import io
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

DEFAULT_MEGABYTES = 2048
_PAGE_BYTES = 4096
_OURS = re.compile(r"[0-9a-f]{64}\.(zip|[0-9a-f]{32}\.part)")  # The user may keep other files in the folder.


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("WORKBENCH_CACHE_DIR") or user_cache / "warp-workbench")


def digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def entry_for(inputs: object, folder: Path | None = None) -> Path:
    return (folder or cache_folder()) / f"{digest(inputs)}.zip"


def read_entry(path: Path, *names: str) -> list[bytes] | None:
    """Reads the named members of an entry. Returns None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:  # checks each member's CRC
            members = [*map(archive.read, names)]
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return members


def write_entry(path: Path, members: Mapping[str, str | bytes]) -> None:
    """Writes an entry atomically: readers see all of it or nothing, even if this process is killed."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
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
        _keep_to_size(path.parent, content.tell())


def _keep_to_size(folder: Path, added: int) -> None:
    """Listing a folder is slow, so it waits until an eighth of the limit has been added, by any process."""
    megabytes = os.environ.get("WORKBENCH_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise ValueError(f"WORKBENCH_CACHE_MB must be a whole number, not {megabytes!r}.")
    limit = int(megabytes) << 20
    with (folder / "workbench-pages").open("ab") as tally:  # It has a byte for each page added.
        tally.write(bytes(added // _PAGE_BYTES + 1))
        if tally.tell() * _PAGE_BYTES < limit // 8:
            return
        tally.truncate(0)
    room, entries = limit - limit // 8, []
    for entry in filter(lambda entry: _OURS.fullmatch(entry.name), folder.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            entries.append((entry.stat(), entry))
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        room -= status.st_size + -status.st_size % _PAGE_BYTES
        if room < 0:
            entry.unlink(missing_ok=True)
