from contextlib import suppress
from typing import Literal

from pydantic import Field

from sentmill.jobs.core.spec import Fraction
from sentmill.jobs.data.labeled_spec import RequiredUserFile
from sentmill.jobs.evaluation.spec import SCORING_SPECS
from sentmill.jobs.models.architectures import get_architecture
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER, ScoringSpec
from sentmill.jobs.training.spec import LoopSpec
from sentmill.storage.errors import InputError
from sentmill.storage.tables.options import ReadOptions

# The default base's hidden size. A teacher up to this size is the better initialization for its student.
_MAX_TEACHER_BASE_SIZE = 384


class DistillationSpec(LoopSpec, ReadOptions):
    """Train a small, fast student to score as MODEL does, on texts that need no labels."""

    inputs_metavar = None

    model: str
    texts: RequiredUserFile = Field(description="A file or directory of rows like those that the student will score.")
    text: list[str] = Field([], description=ScoringSpec.model_fields["text"].description)
    task: Literal["auto", "topics", "relevance", "relatedness"] = Field(
        "auto", description="Which `score` command the student is for."
    )
    student: Literal["transformer", "static"] = Field(
        "transformer", description="static, for topics, has no attention: far faster, and a little worse."
    )
    base: str | None = Field(None, description=f"The encoder to start from. Default: {DEFAULT_ENCODER}, or MODEL.")
    layers: int | None = Field(None, ge=1, description="How many of the base's layers to keep. Default: by MODEL.")
    positive: str | None = Field(None, description="For relevance: which of MODEL's labels means relevant.")
    max_rows: int = Field(100_000, ge=100, description="Train on a sample of at most this many distinct rows.")
    max_length: int | None = Field(None, ge=8, description="Truncate the student's texts to this many tokens.")
    valid_share: Fraction = Field(0.1, gt=0, le=0.5, description="The fraction of the rows to hold out, up to 2,000.")
    max_errors: Fraction = Field(0.05, description="The maximum fraction of invalid rows, as 0.05 or 5%.")
    batch_size: int = Field(64, ge=1, description=LoopSpec.model_fields["batch_size"].description)

    @property
    def is_static(self) -> bool:
        return self.student == "static"

    def build_scoring_spec(self, task: str) -> ScoringSpec:
        """Return the spec of the teacher's scoring job for `task`."""
        options = self.get_read_options() | self.model_dump(include={"model", "text", "precision"})
        return SCORING_SPECS[task].parse(options | ({"positive": self.positive} if task == "relevance" else {}))

    def infer_task(self, teacher: ModelConfig) -> str:
        task = self.task if self.task != "auto" else teacher.task or self._infer_only_task(teacher)
        self.build_scoring_spec(task).check_model(teacher)
        if self.is_static and task != "topics":
            raise InputError(f"A static student cannot learn {task}, which compares two texts. Leave --student out.")
        if self.positive is not None and task != "relevance":
            raise InputError(f"--positive is for relevance, not for {task}. Leave it out.")
        return task

    def choose_base(self, teacher: ModelConfig) -> str | None:
        """Return the base model's name, or None if the student is initialized from the teacher."""
        can_shrink = (
            get_architecture(teacher) is not None
            and teacher.hidden_size <= _MAX_TEACHER_BASE_SIZE
            and not self.is_static
        )
        return self.base or (None if can_shrink else DEFAULT_ENCODER)

    def check_base(self, name: str, base: ModelConfig) -> None:
        if get_architecture(base) is None or (self.is_static and base.is_classifier):
            kind = "sentence encoder" if self.is_static else "model"
            raise InputError(f"A student cannot start from {name}. Give --base a {kind} of the BERT family.")
        if self.is_static and (self.layers or self.max_length):
            raise InputError("A static student has no layers, and reads whole texts. Drop --layers and --max-length.")
        if self.layers and self.layers > base.layer_count:
            raise InputError(f"{name} has {base.layer_count} layers. Lower --layers.")

    def _infer_only_task(self, teacher: ModelConfig) -> str:
        if not teacher.is_classifier:
            return "relatedness"
        if self.positive is not None:
            return "relevance"
        compatible_tasks = []
        for task in SCORING_SPECS:
            with suppress(InputError):
                self.build_scoring_spec(task).check_model(teacher)
                compatible_tasks.append(task)
        if len(compatible_tasks) != 1:
            raise InputError(
                f"Cannot tell what {self.model} is to score. "
                f"Pass --task {' or '.join(compatible_tasks or SCORING_SPECS)}."
            )
        return compatible_tasks[0]
