"""A surgery's plan, and its call to the child process."""

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.kinds.surgery.spec import SurgerySpec
from sentmill.jobs.training.payloads import BuiltModel, ModelPlan


class SurgeryPlan(ModelPlan, kw_only=True):
    edits_sha256: str


SurgeryRequest = StepRequest[SurgerySpec, SurgeryPlan]
APPLY_EDITS = ChildFunction("sentmill.jobs.kinds.surgery.entrypoints:apply_edits", SurgeryRequest, BuiltModel)
