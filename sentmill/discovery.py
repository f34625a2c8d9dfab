"""Topic discovery, which returns a table or a `Job` as the scoring functions do."""

from typing import Any, Unpack, overload

from sentmill.job import Job
from sentmill.jobs.data.destinations import check_destination
from sentmill.options import Data, DiscoveryOptions, StrPath, expand_signature
from sentmill.paths import convert_path
from sentmill.scoring import FrameT_co, Records, Rows, Series, TableT
from sentmill.submission import run_job


@overload
def discover_topics(data: Data, *, output: StrPath, **options: Unpack[DiscoveryOptions]) -> Job: ...
@overload
def discover_topics(
    data: Series[FrameT_co], *, output: None = None, **options: Unpack[DiscoveryOptions]
) -> FrameT_co: ...
@overload
def discover_topics(data: TableT, *, output: None = None, **options: Unpack[DiscoveryOptions]) -> TableT: ...
@overload
def discover_topics(data: Rows, *, output: None = None, **options: Unpack[DiscoveryOptions]) -> Records: ...
@overload
def discover_topics(data: Data, *, output: None = None, **options: Unpack[DiscoveryOptions]) -> Any: ...
@expand_signature
def discover_topics(data: Any, *, output: StrPath | None = None, **options: Unpack[DiscoveryOptions]) -> Any:
    """Find the topics of unlabeled texts, and add each text's `topic` and `topic_score`."""
    if output is None and (topics_file := options.get("save_topics")):
        # The job itself may overwrite, because its output is then a temporary file.
        check_destination(convert_path(topics_file), bool(options.get("overwrite")))
    return run_job("discover", data, {**options, "output": output})
