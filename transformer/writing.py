"""Writing a folder of files so that, wherever the process stops, it holds one whole model."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

Files = dict[str, bytes | dict[str, Tensor]]  # by their paths within a folder

_WORK, _LOCK = ".saving", ".saving.lock"
_CURRENT = "current"  # a link to "old" or "new"


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


@contextmanager
def saving_to(folder: Path, tidy: Callable[[Path], None]) -> Iterator[None]:
    """`tidy` completes or undoes what a stopped save has left, both before this one and after it."""

    def clear() -> None:
        tidy(folder)
        shutil.rmtree(folder / _WORK, ignore_errors=True)

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):  # or one save would clear away another's files
        clear()
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise OSError(f"cannot save to {folder}, and any earlier model there is unchanged: {error}") from error
        finally:
            clear()
            with suppress(PermissionError):  # Windows removes no open file
                (folder / _LOCK).unlink()


def drafted(folder: Path, files: Files) -> Path:
    """A hidden folder in `folder` that has `files`, safely on the disk."""
    drafts = folder / _WORK / "new"
    for name, content in files.items():
        (path := drafts / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else b"")
        if not isinstance(content, bytes):
            mode = path.stat().st_mode
            save_file(content, path, {"format": "pt"})
            path.chmod(mode)  # safetensors makes its file private
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return drafts


def _link(path: Path, target: Path, folder: Path) -> None:
    """Atomically."""
    os.symlink(os.path.relpath(target, path.parent), draft := folder / _WORK / "link")
    os.replace(draft, path)


def settle_links(folder: Path) -> None:
    """Replaces each link of `replace_files` by the file that it leads to, or removes it if there is none."""
    work = folder / _WORK
    for name in {path.relative_to(side) for side in (work / "old", work / "new") for path in side.rglob("*")}:
        if (folder / name).is_symlink() and _WORK in Path(os.readlink(folder / name)).parts:
            if (work / _CURRENT / name).exists():
                os.replace(work / _CURRENT / name, folder / name)
            else:
                (folder / name).unlink()


def replace_files(folder: Path, files: Files, outdated: Collection[str]) -> None:
    """Put `files` in place and remove the `outdated`, all at one instant. Call it under `saving_to(settle_links)`.

    Their names are fixed, so no one rename can switch them all. Each becomes a link through one link to a folder,
    and that is switched. A folder with no model needs none of this, if the file that makes it one comes last.
    """

    def is_unchanged(name: str) -> bool:
        return (
            isinstance(files[name], bytes) and (folder / name).is_file() and (folder / name).read_bytes() == files[name]
        )

    changed = {name: content for name, content in files.items() if not is_unchanged(name)}
    removed = [name for name in outdated if name not in files and (folder / name).exists()]
    drafts, work = drafted(folder, changed), folder / _WORK
    for name in changed:
        (folder / name).parent.mkdir(exist_ok=True)
    if len(changed) + len(removed) == 1 or not (folder / next(reversed(files))).exists():
        for name in removed:
            (folder / name).unlink()
        for name in changed:
            os.replace(drafts / name, folder / name)
        return
    for name in (*changed, *removed):
        (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).exists():
            os.link((folder / name).resolve(), work / "old" / name)
    _link(work / _CURRENT, work / "old", folder)
    for name in (*changed, *removed):
        _link(folder / name, work / _CURRENT / name, folder)
    _link(work / _CURRENT, drafts, folder)
