"""Output files, each replaced whole or not at all."""

import os
import secrets
import shutil
from datetime import UTC, datetime
from pathlib import Path

from allocscope.errors import UserError


def default_path(end: int) -> Path:
    return Path(f"container_env_snapshot_as_of-{datetime.fromtimestamp(end, UTC):%Y%m%dT%H%M%SZ}.xlsx")


def check(path: Path) -> None:
    """Fails now for what would fail after minutes of queries."""
    target = Path(os.path.realpath(path))
    if not os.path.isdir(target.parent):
        raise UserError(f"cannot write {path}: its folder does not exist")
    if os.path.exists(target) and not os.path.isfile(target):
        raise UserError(f"cannot write {path}: it is not a regular file")
    if not os.access(target.parent, os.W_OK):
        raise UserError(f"cannot write {path}: its folder is not writable")


def replace(path: Path, content: bytes) -> None:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".allocscope-{secrets.token_hex(8)}.tmp")
    try:
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
