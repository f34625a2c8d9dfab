"""A surgery job: one step, which applies the edits and registers the result."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext, StepContext
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.kinds.surgery.edit_plan import EditPlan
from sentmill.jobs.kinds.surgery.edits import Edit, read_toml
from sentmill.jobs.kinds.surgery.glossary import read_glossary
from sentmill.jobs.kinds.surgery.model_card import render_model_card
from sentmill.jobs.kinds.surgery.payloads import APPLY_EDITS, SurgeryPlan
from sentmill.jobs.kinds.surgery.report import format_edits
from sentmill.jobs.kinds.surgery.spec import SurgerySpec
from sentmill.jobs.kinds.surgery.token_vocabulary import TokenVocabulary
from sentmill.jobs.kinds.surgery.word_vocabulary import WordVocabulary
from sentmill.jobs.models import references
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.jobs.training.workflow import ModelWorkflow
from sentmill.storage.errors import InputError
from sentmill.storage.files import compute_checksum
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.records import Json
from sentmill.storage.tables.formats import get_format
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace


class SurgeryWorkflow(ModelWorkflow[SurgerySpec, SurgeryPlan]):
    plan_type, build_function = SurgeryPlan, APPLY_EDITS

    def check(
        self, workspace: Workspace, spec: SurgerySpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        edits = read_edits(spec)
        model, model_config = references.resolve_model(workspace, spec.model)
        _validate_edits(model_config, edits, spec)
        return model, describe_sources([spec.edits], [], model)

    def stage(self, context: StagingContext[SurgerySpec]) -> StagedJob:
        edits, staged_path = read_edits(context.spec), context.scratch / "edits.json"
        staged_path.write_text(json.dumps([vars(edit) for edit in edits]))
        plan = SurgeryPlan(
            files={"edits": context.store_file(staged_path, "edits.json")},
            edits_sha256=compute_checksum(context.spec.edits),
            signature=references.load_model_config(context.workspace, context.job.model).build_signature(),
        )
        return StagedJob([Step(name="edit", stage=0, rows=len(edits))], plan, len(edits))

    def describe_build(self, context: StepContext[SurgerySpec, SurgeryPlan], built: BuiltModel) -> Json:
        return {"surgery": built.metrics["surgery"] | {"edits_sha256": context.plan.edits_sha256}}

    def render_card(self, name: str, model_config: ModelConfig, card: Json) -> str:
        return render_model_card(name, model_config, card)

    def format_result(self, job: Job) -> str:
        return format_edits(job.metrics)


def read_edits(spec: SurgerySpec) -> list[Edit]:
    if spec.edits.is_dir():
        raise InputError(f"{spec.edits} is a directory. Give --edits one TOML file or one glossary.")
    [path] = find_tables([spec.edits])
    edits = read_glossary(path, spec) if get_format(path) else read_toml(path, spec.encoding)
    if not edits:
        raise InputError(f"{path} holds no edits. `sentmill surgery MODEL --suggest CORPUS` writes some to start from.")
    return edits


def _validate_edits(model_config: ModelConfig, edits: list[Edit], spec: SurgerySpec) -> None:
    """Raise `InputError` for invalid edits at submission, if the tokenizer can be loaded without transformers."""
    path = model_config.network.directory / "tokenizer.json"
    if model_config.is_skip_thought and model_config.directory.is_dir():
        EditPlan(WordVocabulary.from_network(model_config.network), edits, spec.reuse_slots)
    elif path.is_file() and not model_config.settings.get("do_lower_case"):
        EditPlan(TokenVocabulary(Tokenizer.from_file(str(path))), edits, spec.reuse_slots)
