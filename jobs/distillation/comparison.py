"""Compare the student's agreement and throughput with the teacher's on the validation rows."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from sentmill.jobs.core.calls import LocalModel
from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.distillation.payloads import COMPARE, DistillationRequest
from sentmill.jobs.distillation.profiling import profile_student
from sentmill.jobs.distillation.student_metadata import uses_cosine_similarity
from sentmill.jobs.distillation.teacher_targets import load_scorer
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.similarity import FLOOR_KEY, load_floor
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.metrics.correlation import compute_pearson
from sentmill.jobs.models.config import METADATA_FILE
from sentmill.jobs.scoring.precision import choose_precision, score_with_fallback
from sentmill.jobs.scoring.scorer import Scorer, Scores
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.storage.records import Json

# A metric below its threshold produces a warning.
_WARNING_THRESHOLDS = {"same_labels": 0.8, "same_among_relevant": 0.7, "pearson": 0.8, "times_as_fast": 1.2}


@COMPARE.implement
def compare_with_teacher(request: DistillationRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    inputs = Examples.load(request.files["valid"]).inputs
    teacher = load_scorer(request, request.model, device)
    if uses_cosine_similarity(teacher.model.model_config):
        _copy_similarity_floor(teacher.model, request.output_path)
    student_paths = LocalModel(request.spec.name, request.output_path, request.scratch / "prepared")
    student = load_scorer(request, student_paths, device, is_teacher=False)
    if request.plan.task == "topics":
        profile_student(request, teacher.model.model_config, student.model, progress)
    (baseline, teacher_speed), (candidate, student_speed) = (
        _score_timed(scorer, inputs, progress) for scorer in (teacher, student)
    )
    comparison = {metric.name: metric.mean for metric in teacher.compare(candidate, baseline) if len(metric.values)}
    if request.plan.task == "relatedness":
        comparison["pearson"] = compute_pearson(candidate["score"], baseline["score"])
    comparison["times_as_fast"] = student_speed["rows_per_second"] / teacher_speed["rows_per_second"]
    capacity_hint = "--student transformer" if student.model.model_config.is_static else "more --layers"
    warnings = [
        f"Warning: {name} is only {comparison[name]:.2f}. "
        + (
            "Keep the teacher, or try a smaller student."
            if name == "times_as_fast"
            else f"Try more texts, {capacity_hint} or another --base."
        )
        for name, threshold in _WARNING_THRESHOLDS.items()
        if comparison.get(name, threshold) < threshold
    ]
    metrics: Json = {name: round(value, 4) for name, value in comparison.items()}
    return BuiltModel(metrics | {"speed": {"teacher": teacher_speed, "student": student_speed}}, warnings)


def _copy_similarity_floor(teacher: Model, student_directory: Path) -> None:
    """Copy the teacher's similarity floor, so that the student maps equal cosines to equal scores."""
    path = student_directory / METADATA_FILE
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {FLOOR_KEY: load_floor(teacher)}, indent=2))


def _score_timed(scorer: Scorer[Any], inputs: list[Input], progress: ProgressReporter) -> tuple[Scores, Json]:
    precision_check = choose_precision(scorer, inputs, sys.maxsize, sys.maxsize, progress)
    started = time.perf_counter()
    scores, _ = score_with_fallback(scorer, inputs, precision_check.precision, watchdog=progress)
    return scores, {"engine": precision_check.engine, "rows_per_second": len(inputs) / (time.perf_counter() - started)}
