"""Permissions of Sentmill's own files: private to their owner, or shared with one Unix group.

A configured directory (the home, the store, or the parent of the SQLite file) is never changed, because it may be
`~` or `/tmp`. Its mode selects the policy for Sentmill's entries in it: 2770 shares them with its group.
"""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# The entries that Sentmill creates in a directory: regular expression to nested layout. None matches any content.
DirectoryLayout = Mapping[str, "DirectoryLayout | None"]

_SHARED_BITS = stat.S_ISGID | stat.S_IRWXG


def get_shared_group(directory: Path) -> int | None:
    """Return the group id of `directory` if its mode is 2770, else None."""
    with suppress(OSError):
        status = directory.stat()
        if status.st_mode & (_SHARED_BITS | stat.S_IRWXO) == _SHARED_BITS:
            return status.st_gid
    return None


def create_directory(directory: Path, group_id: int | None = None) -> Path:
    """Create `directory` and its missing parents, whatever the umask. Existing directories keep their mode."""
    if not directory.is_dir():
        create_directory(directory.parent, group_id)
        directory.mkdir(mode=0o700, exist_ok=True)
        restrict_path(directory, group_id)
    return directory


def restrict_path(path: Path, group_id: int | None = None) -> None:
    """Give `group_id`, if any, the owner's access to `path`, and remove all other access.

    Symbolic links, other users' files and file systems without modes are left as they are.
    """
    with suppress(OSError):
        status = path.lstat()
        if status.st_uid != os.geteuid() or stat.S_ISLNK(status.st_mode) or _is_restricted(status, group_id):
            return
        if group_id is not None and status.st_gid != group_id:
            os.chown(path, -1, group_id)
        path.chmod(_compute_mode(status, group_id))


def restrict_entries(directory: Path, layout: DirectoryLayout, group_id: int | None = None) -> None:
    """Restrict the entries of `directory` that match `layout`.

    A subdirectory that also holds other entries, or is a symbolic link, keeps its mode and is searched in turn.
    """
    for pattern, nested_layout in layout.items():
        for path in _find_entries(directory, pattern):
            with suppress(OSError):
                if _is_restricted(path.stat(), group_id):
                    continue
                if not path.is_symlink() and _matches_layout(path, nested_layout):
                    _restrict_tree(path, group_id)
                elif nested_layout:
                    restrict_entries(path, nested_layout, group_id)


def _find_entries(directory: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return [path for path in directory.iterdir() if re.fullmatch(pattern, path.name)]
    return []


def _matches_layout(path: Path, layout: DirectoryLayout | None) -> bool:
    return layout is None or all(
        any(re.fullmatch(pattern, entry.name) and _matches_layout(entry, nested) for pattern, nested in layout.items())
        for entry in path.iterdir()
    )


def _restrict_tree(root: Path, group_id: int | None) -> None:
    # Bottom-up, so that an interrupted pass leaves `root` unrestricted and is repeated.
    for parent, directory_names, file_names in os.walk(root, topdown=False):
        for name in (*file_names, *directory_names):
            restrict_path(Path(parent, name), group_id)
    restrict_path(root, group_id)


def _compute_mode(status: os.stat_result, group_id: int | None) -> int:
    owner_bits = status.st_mode & stat.S_IRWXU
    if group_id is None:
        return owner_bits
    return owner_bits | owner_bits >> 3 | (stat.S_ISGID if stat.S_ISDIR(status.st_mode) else 0)


def _is_restricted(status: os.stat_result, group_id: int | None) -> bool:
    return stat.S_IMODE(status.st_mode) == _compute_mode(status, group_id) and group_id in (None, status.st_gid)
