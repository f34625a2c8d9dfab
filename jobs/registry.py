"""Every job kind, by the command that submits it."""

from functools import partial
from typing import TYPE_CHECKING, Any

from sentmill.jobs.core.kind import JobKind

if TYPE_CHECKING:
    from sentmill.jobs.core.spec import JobSpec
    from sentmill.jobs.core.workflow import Workflow

_Scoring = partial(JobKind, workflow="scoring.workflow:ScoringWorkflow", report="report.scoring:build_scoring_sections")
_Training = partial(JobKind, report="report.training:build_training_sections", row_verb="used")

JOB_KINDS = {
    "score relatedness": _Scoring("kinds.relatedness.spec:RelatednessSpec"),
    "score relevance": _Scoring("kinds.relevance.spec:RelevanceSpec"),
    "score topics": JobKind(
        "kinds.topics.spec:TopicsSpec",
        "kinds.topics.workflow:TopicsWorkflow",
        "kinds.topics.report:build_topic_sections",
    ),
    "embed": _Scoring("kinds.embedding.spec:EmbeddingSpec", help="Turn every text into a vector."),
    "match": JobKind(
        "matching.spec:MatchSpec",
        "matching.workflow:MatchWorkflow",
        "matching.report:build_match_sections",
        help="Find each query's best rows in a corpus.",
        row_verb="searched",
    ),
    "dedupe": JobKind(
        "kinds.deduplication.spec:DeduplicationSpec",
        "kinds.deduplication.workflow:DeduplicationWorkflow",
        "kinds.deduplication.report:build_deduplication_sections",
        help="Find exact, near-identical and reworded duplicates.",
        row_verb="compared",
    ),
    "discover": JobKind(
        "kinds.discovery.spec:DiscoverySpec",
        "kinds.discovery.workflow:DiscoveryWorkflow",
        "kinds.discovery.report:build_discovery_sections",
        help="Find and name the topics of unlabeled texts.",
    ),
    "train skipthought": _Training(
        "kinds.skipthought.spec:SkipThoughtSpec", "kinds.skipthought.workflow:SkipThoughtWorkflow", unit="sentences"
    ),
    "train relatedness": _Training(
        "kinds.relatedness.training_spec:RelatednessTrainingSpec", "kinds.relatedness.workflow:RelatednessWorkflow"
    ),
    "train relevance": _Training(
        "kinds.relevance.training_spec:RelevanceTrainingSpec", "training.supervised:ClassifierWorkflow"
    ),
    "train topics": _Training(
        "kinds.topics.training_spec:TopicsTrainingSpec", "training.supervised:ClassifierWorkflow"
    ),
    "train embeddings": _Training(
        "kinds.embedding.training_spec:EmbeddingTrainingSpec", "kinds.embedding.workflow:EmbeddingTrainingWorkflow"
    ),
    "labels check": JobKind(
        "kinds.labels.spec:LabelCheckSpec",
        "kinds.labels.workflow:LabelCheckWorkflow",
        "kinds.labels.report:build_check_sections",
    ),
    "labels next": JobKind(
        "kinds.labels.spec:LabelSelectionSpec",
        "kinds.labels.workflow:LabelSelectionWorkflow",
        "kinds.labels.report:build_selection_sections",
    ),
    "expand": JobKind(
        "kinds.skipthought.spec:ExpansionSpec",
        "kinds.skipthought.workflow:ExpansionWorkflow",
        help="Add the words of a word-vector file to a skip-thought encoder.",
        unit=None,
    ),
    "surgery": JobKind(
        "kinds.surgery.spec:SurgerySpec",
        "kinds.surgery.workflow:SurgeryWorkflow",
        "kinds.surgery.report:build_surgery_sections",
        help="Add words or meanings to a model, without training.",
        unit="edits",
    ),
    "distill": _Training(
        "distillation.spec:DistillationSpec",
        "distillation.workflow:DistillationWorkflow",
        help="Train a small, fast student on a model's outputs.",
    ),
    "evaluate": JobKind(
        "evaluation.spec:EvaluationSpec",
        "evaluation.workflow:EvaluationWorkflow",
        "report.training:build_evaluation_sections",
        help="Measure a model on labeled rows.",
    ),
}
# The help line of each first word that several kinds share.
COMMAND_GROUPS = {
    "labels": "Find doubtful labels, or the rows that are most worth labeling.",
    "score": "Score every row for relatedness, relevance or topics.",
    "train": "Train a sentence encoder, or a relatedness, relevance or topic model.",
}


def get_spec_class(kind: str) -> "type[JobSpec]":
    return JOB_KINDS[kind].load_spec_class()


def get_workflow(kind: str) -> "Workflow[Any, Any]":
    return JOB_KINDS[kind].load_workflow()
