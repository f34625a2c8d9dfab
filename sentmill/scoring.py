"""The scoring functions.

With in-memory `data` and no `output`, each returns a new table of the same kind with the added columns. With `output`,
each writes that file and returns the `Job`.
"""

from typing import Any, Protocol, TypeVar, Unpack, overload

from sentmill.job import Job
from sentmill.options import (
    Data,
    EmbeddingOptions,
    RelatednessOptions,
    RelevanceOptions,
    StrPath,
    Table,
    TopicsOptions,
    expand_signature,
)
from sentmill.submission import run_job

TableT = TypeVar("TableT", bound=Table)
FrameT_co = TypeVar("FrameT_co", covariant=True)
Rows = list[Any] | tuple[Any, ...]
Records = list[dict[str, Any]]


class Series(Protocol[FrameT_co]):
    def to_frame(self) -> FrameT_co: ...


@overload
def embed_texts(data: Data, *, output: StrPath, **options: Unpack[EmbeddingOptions]) -> Job: ...
@overload
def embed_texts(data: Series[FrameT_co], *, output: None = None, **options: Unpack[EmbeddingOptions]) -> FrameT_co: ...
@overload
def embed_texts(data: TableT, *, output: None = None, **options: Unpack[EmbeddingOptions]) -> TableT: ...
@overload
def embed_texts(data: Rows, *, output: None = None, **options: Unpack[EmbeddingOptions]) -> Records: ...
@overload
def embed_texts(data: Data, *, output: None = None, **options: Unpack[EmbeddingOptions]) -> Any: ...
@expand_signature
def embed_texts(data: Any, *, output: StrPath | None = None, **options: Unpack[EmbeddingOptions]) -> Any:
    """Add an `embedding` to each text."""
    return run_job("embed", data, {**options, "output": output})


@overload
def score_relatedness(data: Data, *, output: StrPath, **options: Unpack[RelatednessOptions]) -> Job: ...
@overload
def score_relatedness(
    data: Series[FrameT_co], *, output: None = None, **options: Unpack[RelatednessOptions]
) -> FrameT_co: ...
@overload
def score_relatedness(data: TableT, *, output: None = None, **options: Unpack[RelatednessOptions]) -> TableT: ...
@overload
def score_relatedness(data: Rows, *, output: None = None, **options: Unpack[RelatednessOptions]) -> Records: ...
@overload
def score_relatedness(data: Data, *, output: None = None, **options: Unpack[RelatednessOptions]) -> Any: ...
@expand_signature
def score_relatedness(data: Any, *, output: StrPath | None = None, **options: Unpack[RelatednessOptions]) -> Any:
    """Add the `relatedness` of each pair of texts, from 1 to 5 or on the model's own scale."""
    return run_job("score relatedness", data, {**options, "output": output})


@overload
def score_relevance(data: Data, *, output: StrPath, **options: Unpack[RelevanceOptions]) -> Job: ...
@overload
def score_relevance(
    data: Series[FrameT_co], *, output: None = None, **options: Unpack[RelevanceOptions]
) -> FrameT_co: ...
@overload
def score_relevance(data: TableT, *, output: None = None, **options: Unpack[RelevanceOptions]) -> TableT: ...
@overload
def score_relevance(data: Rows, *, output: None = None, **options: Unpack[RelevanceOptions]) -> Records: ...
@overload
def score_relevance(data: Data, *, output: None = None, **options: Unpack[RelevanceOptions]) -> Any: ...
@expand_signature
def score_relevance(data: Any, *, output: StrPath | None = None, **options: Unpack[RelevanceOptions]) -> Any:
    """Add the `relevance` of each pair's second text to its first, from 0 to 1, and `relevant`."""
    return run_job("score relevance", data, {**options, "output": output})


@overload
def score_topics(data: Data, *, output: StrPath, **options: Unpack[TopicsOptions]) -> Job: ...
@overload
def score_topics(data: Series[FrameT_co], *, output: None = None, **options: Unpack[TopicsOptions]) -> FrameT_co: ...
@overload
def score_topics(data: TableT, *, output: None = None, **options: Unpack[TopicsOptions]) -> TableT: ...
@overload
def score_topics(data: Rows, *, output: None = None, **options: Unpack[TopicsOptions]) -> Records: ...
@overload
def score_topics(data: Data, *, output: None = None, **options: Unpack[TopicsOptions]) -> Any: ...
@expand_signature
def score_topics(data: Any, *, output: StrPath | None = None, **options: Unpack[TopicsOptions]) -> Any:
    """Add each text's `topic` and `topic_score`, from `topics` or by the classifier `model`."""
    return run_job("score topics", data, {**options, "output": output})
