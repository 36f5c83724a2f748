"""Replace a file whole, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path | str) -> Iterator[Path]:
    """Yield the path to write. Whoever could not read the old file can at no time read the new one."""
    path = Path(target).resolve()
    partial, existed = path.with_name(f".{path.name}.{os.getpid()}"), path.exists()
    try:
        partial.unlink(missing_ok=True)  # which a killed process may have left
        partial.touch(0o600 if existed else 0o666, exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if existed:
            _copy_permissions(path, partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Cannot write {target}: {error.strerror or error}. Fix that, and run the same command again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    if new.stat().st_gid != old.stat().st_gid:  # the same mode would open the file to another group
        shutil.chown(new, group=old.stat().st_gid)
    shutil.copymode(old, new)
