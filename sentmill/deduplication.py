"""The deduplication function."""

from typing import Any, Unpack, overload

from sentmill.job import Job
from sentmill.options import Data, DeduplicationOptions, StrPath, expand_signature
from sentmill.scoring import FrameT_co, Records, Rows, Series, TableT
from sentmill.submission import run_job


@overload
def dedupe_texts(data: Data, *, output: StrPath, **options: Unpack[DeduplicationOptions]) -> Job: ...
@overload
def dedupe_texts(
    data: Series[FrameT_co], *, output: None = None, **options: Unpack[DeduplicationOptions]
) -> FrameT_co: ...
@overload
def dedupe_texts(data: TableT, *, output: None = None, **options: Unpack[DeduplicationOptions]) -> TableT: ...
@overload
def dedupe_texts(data: Rows, *, output: None = None, **options: Unpack[DeduplicationOptions]) -> Records: ...
@overload
def dedupe_texts(data: Data, *, output: None = None, **options: Unpack[DeduplicationOptions]) -> Any: ...
@expand_signature
def dedupe_texts(data: Any, *, output: StrPath | None = None, **options: Unpack[DeduplicationOptions]) -> Any:
    """Add `duplicate_of`, the number from 1 of the row that is kept, and `duplicate_score`; or `drop` those rows."""
    return run_job("dedupe", data, {**options, "output": output})
