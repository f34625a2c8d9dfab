from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.kinds.embedding.training_spec import EmbeddingTrainingSpec
from sentmill.jobs.training.payloads import BuiltModel, ModelPlan, PreparedData

EmbeddingRequest = StepRequest[EmbeddingTrainingSpec, ModelPlan]
MINE = ChildFunction("sentmill.jobs.kinds.embedding.mining:mine_negatives", EmbeddingRequest, PreparedData)
TRAIN = ChildFunction("sentmill.jobs.kinds.embedding.entrypoints:train", EmbeddingRequest, BuiltModel)
