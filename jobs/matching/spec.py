from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import Field, field_validator, model_validator

from sentmill.jobs.corpus.spec import CorpusSpec, VectorSpec
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.tables.reading import find_tables

Method = Literal["hybrid", "dense", "lexical"]
RANK, MATCH_SCORE, MATCH_ROW = "rank", "match_score", "match_row"
# The role of the relevance model, and its option.
RERANK_MODEL = "rerank_model"

_RERANKED_CANDIDATES = 30


class RetrievalSpec(VectorSpec):
    """The spec of the steps that embed the queries or the corpus."""

    scorer = "sentmill.jobs.matching.scorer:RetrievalScorer"
    multilingual_hint = "Pass --model {encoder}, or --method lexical."

    method: Method = "hybrid"
    is_corpus: bool = False

    def requires_english(self) -> bool:
        return self.method != "lexical"


class MatchSpec(CorpusSpec):
    """Find the best rows of CORPUS for each row of QUERIES, by meaning, words and spelling."""

    inputs_metavar = "QUERIES..."
    trailing_arguments = ("corpus",)
    shard_spec_class = RetrievalSpec

    corpus: Path
    corpus_text: str | None = Field(
        None, description="The corpus's text column. Default: the one that --text names, or else inferred."
    )
    top_k: int = Field(10, ge=1, le=10_000, description="The most matches for each query.")
    min_score: float | None = Field(None, ge=0, le=1, description="Leave out matches with a lower match_score.")
    method: Method = Field(
        "hybrid", description="dense compares vectors, lexical compares words and spelling, and hybrid joins both."
    )
    rerank: bool = Field(False, description="Score the best candidates with a relevance model. Many times slower.")
    rerank_model: str = Field(
        RelevanceSpec.model_fields["model"].default, description="The relevance model. Implies --rerank."
    )

    @field_validator("corpus")
    @classmethod
    def _make_corpus_absolute(cls, corpus: Path) -> Path:
        return corpus.absolute()

    @model_validator(mode="before")
    @classmethod
    def _imply_rerank(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"rerank": True} | values if RERANK_MODEL in values else values

    @property
    def candidate_count(self) -> int:
        """The number of distinct corpus texts that the search returns for each query."""
        return max(self.top_k, _RERANKED_CANDIDATES) if self.rerank else self.top_k

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({RANK: pa.int64(), MATCH_SCORE: pa.float64(), MATCH_ROW: pa.int64()})

    def build_corpus_spec(self, text: list[str] | None = None) -> RetrievalSpec:
        """Return the spec of the corpus steps. It is the same for dense and hybrid, which so share stored vectors."""
        method = "hybrid" if self.method == "dense" else self.method
        values = self.build_shard_spec().model_dump() | {"is_corpus": True, "method": method, "text": text or []}
        return RetrievalSpec.model_validate(values)

    def build_rerank_spec(self) -> RelevanceSpec:
        return RelevanceSpec(model=self.rerank_model, precision=self.precision, long=self.long)

    def list_other_inputs(self) -> list[Path]:
        return find_tables([self.corpus])
