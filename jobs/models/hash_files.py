"""The file format of a set of row hashes: the hashes, sorted and concatenated."""

from pathlib import Path

HASH_BYTES = 8


def write_hashes(hashes: set[bytes], path: Path) -> Path:
    path.write_bytes(b"".join(sorted(hashes)))
    return path


def read_hashes(path: Path) -> set[bytes]:
    content = path.read_bytes()
    return {content[start : start + HASH_BYTES] for start in range(0, len(content), HASH_BYTES)}
