"""Paths and model references as Python callers pass them."""

import os
from pathlib import Path

from sentmill.storage.remote.locations import is_remote


def convert_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`, as a shell does for a command."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for a name such as ~draft.csv)


def convert_location(name: str | os.PathLike[str]) -> str | Path:
    """Return a URL or `-` unchanged, and anything else as a path."""
    return name if is_remote(name) else convert_path(name)


def convert_model_reference(model: str | os.PathLike[str]) -> str:
    """Make a path object absolute, so that it never selects a registered model of the same name."""
    return model if isinstance(model, str) else str(convert_path(model).absolute())
