"""Typed records, and their conversion to and from JSON values.

The standard `json` module encodes those values: msgspec's codec rejects NaN and surrogate-escaped file names.
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import msgspec

# Only for free-form data: metrics, model cards, model config files and a spec's stored values.
Json = dict[str, Any]
T = TypeVar("T")


class Record(msgspec.Struct, omit_defaults=True):
    """Conversion ignores unknown keys. A field that is added to a stored record needs a default."""


def to_json(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_encode)


def from_json(value: object, record_type: type[T]) -> T:
    return msgspec.convert(value, record_type, dec_hook=_decode)


def _encode(value: Any) -> object:
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "model_dump"):  # A job's spec. Its class is sent too, since a field may declare a base class.
        return f"{type(value).__module__}:{type(value).__name__}", value.model_dump(mode="json")
    return value.item()  # A NumPy scalar.


def _decode(value_type: type, value: Any) -> object:
    return Path(value) if value_type is Path else resolve_name(value[0]).model_validate(value[1])
