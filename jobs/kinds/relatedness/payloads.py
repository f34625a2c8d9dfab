"""A relatedness training's call to its child processes."""

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.kinds.relatedness.training_spec import RelatednessTrainingSpec
from sentmill.jobs.training.payloads import BuiltModel, SupervisedPlan

RelatednessRequest = StepRequest[RelatednessTrainingSpec, SupervisedPlan]
TRAIN = ChildFunction("sentmill.jobs.kinds.relatedness.entrypoints:train", RelatednessRequest, BuiltModel)
