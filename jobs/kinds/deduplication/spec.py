import pyarrow as pa
from pydantic import Field

from sentmill.jobs.corpus.spec import CorpusSpec, VectorSpec
from sentmill.jobs.models.config import ModelConfig

DUPLICATE_OF = "duplicate_of"
DUPLICATE_SCORE = "duplicate_score"
# The shard steps' columns, besides the vector.
TEXT_HASH = "text_hash"
NUMBER_HASH = "number_hash"
SIGNATURE = "signature"
SIGNATURE_BYTES = 32


class FingerprintSpec(VectorSpec):
    scorer = "sentmill.jobs.kinds.deduplication.scorer:FingerprintScorer"

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        fingerprints = {TEXT_HASH: pa.string(), NUMBER_HASH: pa.uint32(), SIGNATURE: pa.binary(SIGNATURE_BYTES)}
        return pa.unify_schemas([super().build_output_schema(model_config), pa.schema(fingerprints)])

    def requires_english(self) -> bool:
        return False


class DeduplicationSpec(CorpusSpec):
    """Find exact, near-identical and reworded duplicates, and keep the first row of each group."""

    shard_spec_class = FingerprintSpec

    threshold: float = Field(
        0.8, gt=0, le=1, description="The lowest duplicate_score of a duplicate. 1 finds exact duplicates only."
    )
    drop: bool = Field(False, description="Leave the duplicates out of the output.")

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({DUPLICATE_OF: pa.int64(), DUPLICATE_SCORE: pa.float64()})
