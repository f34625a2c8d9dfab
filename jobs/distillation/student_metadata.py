"""The metadata that a student inherits from its teacher, so that jobs handle both identically."""

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT
from sentmill.jobs.distillation.payloads import DistillationPlan
from sentmill.jobs.kinds.relatedness.spec import get_model_scale
from sentmill.jobs.models.config import ModelConfig, build_transformer_signature
from sentmill.storage.payloads import ModelSignature
from sentmill.storage.records import Json


def uses_cosine_similarity(teacher: ModelConfig) -> bool:
    """Return whether `teacher` scores relatedness by cosine. Only then is the student also an encoder."""
    return not teacher.is_classifier and not teacher.task and teacher.similarity == "cosine"


def build_student_metadata(teacher: ModelConfig, plan: DistillationPlan) -> Json:
    """Return the content of the student's sentmill.json."""
    teacher_checksums = {f"teacher: {name}": digest for name, digest in teacher.metadata.get("data_sha256", {}).items()}
    metadata = {"format": 1, "data_sha256": teacher_checksums | plan.data_summary.sha256}
    if uses_cosine_similarity(teacher):
        return metadata
    metadata = {"text_columns": plan.text_columns} | teacher.metadata | metadata | {"task": plan.task}
    scheme = teacher.metadata.get("scheme", {})
    if plan.task == "topics":
        return metadata | {"labels": teacher.labels, "scheme": scheme | {"multi_label": teacher.is_multi_label}}
    if plan.task == "relevance":
        return metadata | {"labels": [NOT_RELEVANT, RELEVANT], "scheme": scheme | {"pairs": True}}
    return metadata | ({"scale": scale} if (scale := get_model_scale(teacher)) else {})


def build_student_signature(teacher: ModelConfig, plan: DistillationPlan) -> ModelSignature:
    metadata, pooling = build_student_metadata(teacher, plan), ("mean",) if uses_cosine_similarity(teacher) else ()
    return build_transformer_signature(metadata.get("labels", [plan.task]), metadata, pooling)
