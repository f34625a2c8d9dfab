"""The parameters of training and of expanding a skip-thought encoder."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from sentmill.jobs.data.labeled_spec import RequiredUserFile, UserFile
from sentmill.jobs.models.config import SKIP_THOUGHT
from sentmill.jobs.training.spec import LoopSpec, ModelSpec
from sentmill.storage.payloads import ModelSignature, NetworkSignature
from sentmill.storage.tables.options import ReadOptions

Lines = Literal["auto", "wrapped", "sentences"]
VectorFormat = Literal["auto", "word2vec-binary", "word2vec-text", "glove", "fasttext", "gensim"]
_FORMAT_HELP = "auto detects every format except gensim, whose files are pickles and are read only on request."
DEFAULT_WORD_WIDTH = 256


class SkipThoughtSpec(LoopSpec):
    """Train a sentence encoder on books or other running text, without labels."""

    inputs_metavar = "BOOK_OR_DIRECTORY..."

    vectors: UserFile = Field(None, description="Pretrained word vectors that initialize the word embeddings.")
    vectors_format: VectorFormat = Field("auto", description=_FORMAT_HELP)
    tune_vectors: bool = Field(False, description="Also train the embeddings initialized from --vectors.")
    direction: Literal["uni", "bi", "combined"] = Field(
        "bi", description="Unidirectional, bidirectional, or both encoders concatenated."
    )
    pooling: Literal["last", "mean", "max", "mean+max"] = Field(
        "mean+max", description="How hidden states are pooled into a sentence vector."
    )
    width: int = Field(512, ge=2, multiple_of=2, description="The encoder's hidden size; bi uses half per direction.")
    word_width: int | None = Field(
        None, ge=1, description=f"The word embedding size. Default: that of --vectors, or {DEFAULT_WORD_WIDTH}."
    )
    decoder_width: int = Field(128, ge=1, description="Each decoder's hidden size.")
    vocabulary: int = Field(20_000, ge=1, description="The maximum vocabulary size.")
    min_count: int = Field(3, ge=1, description="Words with fewer occurrences become the unknown token.")
    max_length: int = Field(32, ge=1, description="Truncate training sentences to this many words.")
    negatives: int = Field(10, ge=1, description="Negative samples per target word.")
    reconstruction: float = Field(
        2, ge=0, description="The weight of the loss for predicting a sentence's own words. The paper uses 0."
    )
    epochs: int | None = Field(
        None, ge=0, description="Passes over the corpus; 0 trains nothing. Default: chosen from the corpus size."
    )
    epoch_triples: int | None = Field(None, ge=1, description="Sentence triples to sample per epoch. Default: all.")
    batch_size: int = Field(128, ge=1, description="Sentence triples per step, summed over all processes.")
    lines: Lines = Field("auto", description="Whether lines are wrapped text, or one sentence each.")
    language: str = Field(
        "en", pattern="^[a-z]{2,3}$", description="The language's code, for splitting sentences and stemming."
    )
    encoding: str | None = Field(None, description=ReadOptions.model_fields["encoding"].description)

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        ReadOptions(encoding=self.encoding)
        if self.vectors and self.word_width:
            raise ValueError("--vectors determines the word embedding size. Omit --word-width.")
        if self.tune_vectors and not self.vectors:
            raise ValueError("--tune-vectors needs --vectors.")
        return self

    def build_reader_configs(self) -> list[list[dict[str, Any]]]:
        """Return the GRU configurations of each encoder."""
        uni = [{"width": self.width, "backwards": False}]
        bi = [{"width": self.width // 2, "backwards": backwards} for backwards in (False, True)]
        return {"uni": [uni], "bi": [bi], "combined": [uni, bi]}[self.direction]

    def build_config(self) -> dict[str, Any]:
        return {
            "model_type": "skip-thought",
            "format": 1,
            "readers": [reader for readers in self.build_reader_configs() for reader in readers],
            "pooling": self.pooling.replace("last", "lasttoken").split("+"),
        }

    def build_signature(self) -> ModelSignature:
        config = self.build_config()
        return ModelSignature(NetworkSignature(SKIP_THOUGHT, config), {}, tuple(config["pooling"]), {})


class ExpansionSpec(ModelSpec):
    """Expand a skip-thought encoder's vocabulary with every word of a word-vector file."""

    inputs_metavar = None
    default_pools: ClassVar[list[str]] = ["cpu", "gpu"]

    model: str
    vectors: RequiredUserFile = Field(description="A word2vec, GloVe, fastText or gensim file.")
    vectors_format: VectorFormat = Field("auto", description=_FORMAT_HELP)
    texts: UserFile = Field(None, description="A text file to measure coverage on. Default: a sample of English.")
