"""The keywords of each function, for type checkers and editors. A test compares them with the specs' fields.

An omitted keyword, or None, selects the spec's default. `sentmill COMMAND --help` describes each one.
"""

import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, TypeVar, get_args


class Table(Protocol):
    """A pandas or Polars DataFrame, a Polars LazyFrame, or an Arrow Table or RecordBatch."""

    @property
    def columns(self) -> Any: ...


StrPath = str | os.PathLike[str]
# A path or a URL, several of them, or in-memory rows.
Data = StrPath | Table | Iterable[Any]
# A column's name, its position from 1, or any pandas column label.
Column = Hashable
# A fraction such as 0.05, or a percentage such as "5%".
Fraction = float | str
Pool = Literal["gpu", "cpu"]
InferencePrecision = Literal["auto", "int8", "half", "fp32"]
VectorFormat = Literal["auto", "word2vec-binary", "word2vec-text", "glove", "fasttext", "gensim"]


class JobOptions(TypedDict, total=False):
    pool: Pool | None
    detach: bool
    timeout: float | None
    key: str | None
    priority: Literal["low", "normal", "high"] | None
    # A `Job` or its id, or several.
    after: Any
    progress: bool


class ReadOptions(TypedDict, total=False):
    table: str | None
    query: str | None
    format: str | None
    header: bool | None
    encoding: str | None
    delimiter: str | None
    quoting: Literal["auto", "csv", "none", "backslash", "sql"]
    sheet: str | int | None
    skip_rows: int
    skip_footer: int


class TextOptions(ReadOptions, total=False):
    text: Column | Sequence[Column]
    max_errors: Fraction


class ShardedOptions(JobOptions, TextOptions, total=False):
    overwrite: bool
    output_table: str | None
    output_format: str | None
    precision: InferencePrecision
    long: Literal["cut", "chunks"]
    shard_rows: int | None
    raw_cells: bool
    reuse: bool


class ScoringOptions(ShardedOptions, total=False):
    model: StrPath


class EmbeddingOptions(ScoringOptions, total=False):
    prompt: str | None


class RelatednessOptions(ScoringOptions, total=False):
    pass


class RelevanceOptions(ScoringOptions, total=False):
    threshold: float | None
    positive: str | int | None
    explain: bool


class TopicsOptions(ScoringOptions, total=False):
    topics: Data | Mapping[str, str | Sequence[str]] | None
    method: Literal["sentence", "words"]
    top_k: int | None
    min_score: float | None
    draft: bool
    accuracy: Fraction | None
    novelty: bool
    explain: bool


class DeduplicationOptions(ScoringOptions, total=False):
    threshold: float
    drop: bool


class DiscoveryOptions(ScoringOptions, total=False):
    count: int | None
    save_topics: StrPath | None


class MatchOptions(ScoringOptions, total=False):
    corpus_text: str | int | None
    top_k: int
    min_score: float | None
    method: Literal["hybrid", "dense", "lexical"]
    rerank: bool
    rerank_model: StrPath


class LabeledOptions(TextOptions, total=False):
    label: Column | Sequence[Column]


class LabelParsingOptions(TypedDict, total=False):
    label_separator: str | None
    label_names: StrPath | Sequence[str] | None


class LabelCheckOptions(ScoringOptions, LabelParsingOptions, total=False):
    label: Column | Sequence[Column]


class LabelSelectionOptions(ShardedOptions, total=False):
    pass


class EvaluationOptions(JobOptions, LabeledOptions, LabelParsingOptions, total=False):
    output: StrPath | None
    overwrite: bool
    output_table: str | None
    output_format: str | None
    raw_cells: bool
    against: StrPath | None
    require: str | Sequence[str]
    promote: str | None
    positive: str | int | None
    scale: str | tuple[float, float] | None
    precision: InferencePrecision


class TrainingOptions(JobOptions, total=False):
    epochs: int | None
    batch_size: int
    learning_rate: float | None
    patience: int
    seed: int
    precision: Literal["auto", "fp32"]
    gpus: int | None
    processes: int | None
    checkpoint_seconds: float


class SupervisedOptions(TrainingOptions, LabeledOptions, total=False):
    model: StrPath | None
    valid: Data | None
    max_length: int | None
    valid_share: Fraction
    skip_baseline_check: bool


class ClassifierOptions(SupervisedOptions, total=False):
    head_dropout: float
    imbalance: Literal["auto", "none", "weights", "sampling", "dice"]
    augment: Literal["none", "synonyms", "masked", "typos"]
    augment_model: StrPath
    frozen: bool


class TopicsTrainingOptions(ClassifierOptions, LabelParsingOptions, total=False):
    fine_tune: bool
    adapt: bool
    unlabelled: Data | None
    label_hint: Fraction


class RelevanceTrainingOptions(ClassifierOptions, total=False):
    positive: str | int | None
    contrastive: float


class RelatednessTrainingOptions(SupervisedOptions, total=False):
    fine_tune: bool
    scale: str | tuple[float, float] | None


class EmbeddingTrainingOptions(SupervisedOptions, total=False):
    positive: str | int | None
    hard_negatives: int


class SkipThoughtOptions(TrainingOptions, total=False):
    vectors: StrPath | None
    vectors_format: VectorFormat
    tune_vectors: bool
    direction: Literal["uni", "bi", "combined"]
    pooling: Literal["last", "mean", "max", "mean+max"]
    width: int
    word_width: int | None
    decoder_width: int
    vocabulary: int
    min_count: int
    max_length: int
    negatives: int
    reconstruction: float
    epoch_triples: int | None
    lines: Literal["auto", "wrapped", "sentences"]
    language: str
    encoding: str | None


class ExpansionOptions(JobOptions, total=False):
    vectors_format: VectorFormat
    texts: Data | None


class SurgeryOptions(JobOptions, ReadOptions, total=False):
    reuse_slots: bool
    fit: bool | None


class DistillationOptions(TrainingOptions, TextOptions, total=False):
    task: Literal["auto", "topics", "relevance", "relatedness"]
    student: Literal["transformer", "static"]
    base: StrPath | None
    layers: int | None
    positive: str | int | None
    max_rows: int
    max_length: int | None
    valid_share: Fraction


Function = TypeVar("Function", bound=Callable[..., Any])


def expand_signature(function: Function) -> Function:
    """List the keys of `**options: Unpack[...]` in `inspect.signature`, which `help` and notebook completion read."""
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in get_args(options.annotation)[0].__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
