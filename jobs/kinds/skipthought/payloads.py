"""The plan of a skip-thought training or expansion, and its calls to child processes."""

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.kinds.skipthought.spec import ExpansionSpec, SkipThoughtSpec, VectorFormat
from sentmill.jobs.training.payloads import BuiltModel, ModelPlan, PreparedData


class VectorsPlan(ModelPlan, kw_only=True):
    # The detected format of --vectors, if that is given.
    vectors_format: VectorFormat | None = None


SkipThoughtRequest = StepRequest[SkipThoughtSpec, VectorsPlan]
ExpansionRequest = StepRequest[ExpansionSpec, VectorsPlan]
PREPARE = ChildFunction("sentmill.jobs.kinds.skipthought.entrypoints:prepare", SkipThoughtRequest, PreparedData)
TRAIN = ChildFunction("sentmill.jobs.kinds.skipthought.entrypoints:train", SkipThoughtRequest, BuiltModel)
EXPAND = ChildFunction("sentmill.jobs.kinds.skipthought.expansion:expand_vocabulary", ExpansionRequest, BuiltModel)
