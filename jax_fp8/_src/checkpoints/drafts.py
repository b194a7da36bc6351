"""Replacing a file whole: a draft is written in a hidden folder beside it, and then renamed."""

import contextlib
import fcntl
import os
import platform
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from jax_fp8._src.checkpoints.files import check_regular

_PREFIX = ".jax_fp8-draft-"
_LOCK = ".lock"
# Locks on a shared disk may not reach other machines, so their drafts must also be this old.
_ABANDONED_SECONDS = 3600


def destination(path: Path) -> Path:
    """The file that writing to `path` would change, which a link leads to."""
    with contextlib.suppress(FileNotFoundError):
        check_regular(path)
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    return target


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder for drafts. It stays locked, so one with no lock is a killed process's."""
    own = f"{_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
    for other in folder.glob(f"{_PREFIX}*"):
        # It is in use, or another user's, or already gone.
        with contextlib.suppress(OSError):
            _remove_if_abandoned(other, is_local=other.name.startswith(own))
    with tempfile.TemporaryDirectory(prefix=own, dir=folder, ignore_cleanup_errors=True) as name:
        home = Path(name)
        # The lock takes its name only once it is held, so that nobody finds it free.
        with (home / f"{_LOCK}-new").open("wb") as lock:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.rename(lock.name, home / _LOCK)
            (home / "drafts").mkdir()
            yield home / "drafts"


def _remove_if_abandoned(home: Path, is_local: bool) -> None:
    written = max(path.lstat().st_mtime for path in (home, *home.rglob("*")))
    if time.time() - written < _ABANDONED_SECONDS and not is_local:
        return
    with (home / _LOCK).open("rb+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(home)


@contextlib.contextmanager
def drafting(draft: Path, target: Path) -> Iterator[None]:
    """What is written to `draft` within goes to disk, with the owner and mode of `target`."""
    # For a new file, those of any other. safetensors would make it private.
    draft.touch()
    status = (target if target.exists() else draft).stat()
    yield
    with draft.open("rb+") as stream:
        os.fsync(stream.fileno())
    # Only root can give a file away, but a member of its group can keep that.
    for owner in (-1, status.st_gid), (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(draft, *owner)
    draft.chmod(stat.S_IMODE(status.st_mode))
