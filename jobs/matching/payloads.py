"""A matching job's plan, and its calls to the child process."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from msgspec import field

from sentmill.jobs.core.calls import ChildFunction
from sentmill.jobs.corpus.payloads import CorpusRequest, ShardFile, StageResult
from sentmill.jobs.matching.spec import MatchSpec
from sentmill.jobs.scoring.payloads import PrecisionCheck, ScoringPlan
from sentmill.storage.payloads import Artifact

# Step names.
PREPARE_CORPUS, CORPUS, INDEX, SEARCH = "prepare corpus", "corpus", "index", "search"
# The name of an earlier job's index among a request's files.
EARLIER_INDEX = "earlier_index"


class MatchPlan(ScoringPlan, kw_only=True):
    # The plan of the corpus steps. Its sample is among this plan's files.
    corpus: ScoringPlan
    corpus_row_counts: list[int]
    # Digests of all that determines the corpus's vectors besides its rows, and of all that determines the index.
    vector_key: str = ""
    index_key: str = ""
    # The results of earlier jobs, by the position of the corpus step that copies each.
    earlier_results: dict[str, Artifact] = field(default_factory=dict)

    def describe_corpus_shards(self, paths: Sequence[Path]) -> list[ShardFile]:
        first_rows = accumulate(self.corpus_row_counts[:-1], initial=0)
        return [ShardFile(path, row, self.corpus.text_fields[0]) for path, row in zip(paths, first_rows, strict=True)]


class MatchRequest(CorpusRequest[MatchSpec], kw_only=True):
    plan: MatchPlan
    query_count: int
    # Of the relevance model, by hardware.
    rerank_checks: dict[str, PrecisionCheck]


BUILD_INDEX = ChildFunction("sentmill.jobs.matching.entrypoints:build_match_index", MatchRequest, StageResult)
FIND_MATCHES = ChildFunction("sentmill.jobs.matching.entrypoints:find_matches", MatchRequest, StageResult)
