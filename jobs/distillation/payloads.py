"""A distillation's plan, and its calls to child processes."""

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.distillation.spec import DistillationSpec
from sentmill.jobs.training.payloads import BuiltModel, ModelPlan, PreparedData


class DistillationPlan(ModelPlan, kw_only=True):
    task: str


DistillationRequest = StepRequest[DistillationSpec, DistillationPlan]
COMPUTE_TARGETS = ChildFunction(
    "sentmill.jobs.distillation.teacher_targets:compute_teacher_targets", DistillationRequest, PreparedData
)
TRAIN = ChildFunction("sentmill.jobs.distillation.entrypoints:train", DistillationRequest, BuiltModel)
COMPARE = ChildFunction("sentmill.jobs.distillation.comparison:compare_with_teacher", DistillationRequest, BuiltModel)
