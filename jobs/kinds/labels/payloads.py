from sentmill.jobs.core.calls import ChildFunction
from sentmill.jobs.corpus.payloads import CorpusRequest, StageResult
from sentmill.jobs.kinds.labels.spec import LabelCheckSpec, LabelSelectionSpec

# A label is doubtful if its score is below this and another is suggested.
DOUBTFUL_SCORE = 0.1
# The number of rows in each of the report's tables.
EXAMPLE_COUNT = 30

CHECK = ChildFunction("sentmill.jobs.kinds.labels.entrypoints:check_labels", CorpusRequest[LabelCheckSpec], StageResult)
SELECT = ChildFunction(
    "sentmill.jobs.kinds.labels.entrypoints:select_rows", CorpusRequest[LabelSelectionSpec], StageResult
)
