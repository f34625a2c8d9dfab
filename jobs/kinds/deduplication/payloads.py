"""The calls to the child process, and the file that a `compare` step writes."""

import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.core.calls import ChildFunction
from sentmill.jobs.corpus.payloads import CorpusRequest, StageResult
from sentmill.jobs.kinds.deduplication.spec import DeduplicationSpec

Request = CorpusRequest[DeduplicationSpec]

_MODULE = "sentmill.jobs.kinds.deduplication.entrypoints"
INDEX = ChildFunction(f"{_MODULE}:build_index", Request, StageResult)
COMPARE = ChildFunction(f"{_MODULE}:compare_rows", Request, StageResult)
GROUP = ChildFunction(f"{_MODULE}:group_rows", Request, StageResult)
DROP = ChildFunction(f"{_MODULE}:drop_duplicates", Request, StageResult)

# The number of pairs in each of the report's tables.
EXAMPLE_COUNT = 20
# The pairs that reach the threshold, and examples of the others. `later` and `earlier` are indices in the corpus.
PAIR_SCHEMA = pa.schema(
    {
        "later": pa.int64(),
        "earlier": pa.int64(),
        "score": pa.float64(),
        "similarity": pa.float64(),
        "reason": pa.string(),
    }
)
HAS_REASON = pc.field("reason").is_valid()
