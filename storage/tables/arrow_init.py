"""Prevent Arrow's optional import of pandas, which takes a quarter of a small job's startup time."""

import sys
from importlib.abc import MetaPathFinder

import pyarrow as pa


class _PandasBlocker(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def initialize_arrow_without_pandas() -> None:
    """Block pandas during Arrow's single import attempt. Other libraries can still import it."""
    sys.meta_path.insert(0, finder := _PandasBlocker())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
