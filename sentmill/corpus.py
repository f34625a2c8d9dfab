"""The function that searches a corpus."""

from typing import Any, Unpack, overload

from sentmill.job import Job
from sentmill.options import Data, MatchOptions, StrPath, expand_signature
from sentmill.scoring import FrameT_co, Records, Rows, Series, TableT
from sentmill.submission import run_job


@overload
def match_texts(data: Data, corpus: Data, *, output: StrPath, **options: Unpack[MatchOptions]) -> Job: ...
@overload
def match_texts(
    data: Series[FrameT_co], corpus: Data, *, output: None = None, **options: Unpack[MatchOptions]
) -> FrameT_co: ...
@overload
def match_texts(data: TableT, corpus: Data, *, output: None = None, **options: Unpack[MatchOptions]) -> TableT: ...
@overload
def match_texts(data: Rows, corpus: Data, *, output: None = None, **options: Unpack[MatchOptions]) -> Records: ...
@overload
def match_texts(data: Data, corpus: Data, *, output: None = None, **options: Unpack[MatchOptions]) -> Any: ...
@expand_signature
def match_texts(data: Any, corpus: Data, *, output: StrPath | None = None, **options: Unpack[MatchOptions]) -> Any:
    """Repeat each query in `data` for its best `corpus` rows. Add `rank`, `match_score`, `match_row` and the cells."""
    return run_job("match", data, {**options, "corpus": corpus, "output": output})
