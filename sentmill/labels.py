"""The functions that check labels and choose rows to label. They take and return tables as scoring functions do."""

from typing import Any, Unpack, overload

from sentmill.job import Job
from sentmill.options import Data, LabelCheckOptions, LabelSelectionOptions, StrPath, expand_signature
from sentmill.submission import run_job


@overload
def check_labels(data: Data, *, output: StrPath, **options: Unpack[LabelCheckOptions]) -> Job: ...
@overload
def check_labels(data: Data, *, output: None = None, **options: Unpack[LabelCheckOptions]) -> Any: ...
@expand_signature
def check_labels(data: Any, *, output: StrPath | None = None, **options: Unpack[LabelCheckOptions]) -> Any:
    """Add a `label_score`, which is low for a doubtful label, and a `suggested_label` to each row."""
    return run_job("labels check", data, {**options, "output": output})


@overload
def select_next_rows(
    data: Data, *, model: StrPath, count: int, output: StrPath, **options: Unpack[LabelSelectionOptions]
) -> Job: ...
@overload
def select_next_rows(
    data: Data, *, model: StrPath, count: int, output: None = None, **options: Unpack[LabelSelectionOptions]
) -> Any: ...
@expand_signature
def select_next_rows(
    data: Any, *, model: StrPath, count: int, output: StrPath | None = None, **options: Unpack[LabelSelectionOptions]
) -> Any:
    """Return the `count` rows whose labels would improve the topic model `model` most, the most useful first."""
    return run_job("labels next", data, {**options, "model": model, "count": count, "output": output})
