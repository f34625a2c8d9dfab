"""The workflows of skip-thought training (steps `prepare` and `train`) and of vocabulary expansion (`expand`)."""

from collections.abc import Sequence
from pathlib import Path

from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext, StepContext
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.kinds.skipthought.documents import find_documents, read_sentences
from sentmill.jobs.kinds.skipthought.payloads import EXPAND, PREPARE, TRAIN, VectorsPlan
from sentmill.jobs.kinds.skipthought.spec import ExpansionSpec, SkipThoughtSpec
from sentmill.jobs.kinds.skipthought.vector_files import detect_format, list_vector_files
from sentmill.jobs.models import references
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.jobs.training.workflow import ModelWorkflow
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Step
from sentmill.storage.ledger.steps import NewModel
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile
from sentmill.storage.workspace import Workspace

_PROGRESS_INTERVAL = 50_000


class SkipThoughtWorkflow(ModelWorkflow[SkipThoughtSpec, VectorsPlan]):
    plan_type, prepare_function, build_function = VectorsPlan, PREPARE, TRAIN

    def check(
        self, workspace: Workspace, spec: SkipThoughtSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        return None, describe_sources(find_documents(inputs), list(_list_vector_files(spec).values()), None)

    def stage(self, context: StagingContext[SkipThoughtSpec]) -> StagedJob:
        job, spec, path = context.job, context.spec, context.scratch / "sentences.txt"
        sentence_count = max_document_length = 0
        with path.open("w", encoding="utf-8", newline="\n") as file:
            for document_path in job.sources.tables:
                document_length = 0
                for sentence in read_sentences(Path(document_path), spec.lines, spec.encoding, spec.language):
                    file.write(f"{sentence or ''}\n")
                    sentence_count, document_length = (
                        (sentence_count + 1, document_length + 1) if sentence else (sentence_count, 0)
                    )
                    max_document_length = max(max_document_length, document_length)
                    if sentence_count % _PROGRESS_INTERVAL == 1:
                        context.report_progress(sentence_count)
                file.write("\n")
        if max_document_length < 3:
            raise InputError(
                f"No document has three sentences in a row ({sentence_count:,} in all). Give running text, such as "
                "books; if each line is a sentence, pass --lines sentences."
            )
        plan, corpus = _stage_vectors(context), context.store_file(path, "sentences.txt")
        path.unlink()
        plan.signature, plan.files["sentences"] = spec.build_signature(), corpus
        plan.data |= {"files": len(job.sources.tables), "corpus_sha256": corpus.sha256}
        steps = [Step(name="prepare", stage=0), Step(name="train", stage=1, rows=sentence_count)]
        return StagedJob(steps, plan, sentence_count)


class ExpansionWorkflow(ModelWorkflow[ExpansionSpec, VectorsPlan]):
    plan_type, build_function = VectorsPlan, EXPAND

    def check(
        self, workspace: Workspace, spec: ExpansionSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        if spec.texts and not spec.texts.is_file():
            raise InputError(f"There is no file {spec.texts}. Give --texts a text file, or omit it.")
        files = [*_list_vector_files(spec).values(), *filter(None, [spec.texts])]
        model, model_config = references.resolve_model(workspace, spec.model)
        if not model_config.is_skip_thought:
            raise InputError(
                f"{spec.model} is {model_config.description}. `expand` takes a model from `train skipthought`; "
                "`surgery` adds words to others."
            )
        return model, describe_sources([], files, model)

    def stage(self, context: StagingContext[ExpansionSpec]) -> StagedJob:
        plan, path = _stage_vectors(context), context.scratch / "texts.txt"
        plan.signature = references.load_model_config(context.workspace, context.job.model).build_signature()
        if context.spec.texts:
            with path.open("w", encoding="utf-8") as file:
                file.writelines(line.replace(UNDECODABLE, " ") for line in TextFile(context.spec.texts, None, 0))
            plan.files["texts"] = context.store_file(path, "texts.txt")
        return StagedJob([Step(name="expand", stage=0)], plan, 0)

    def store_model(
        self, context: StepContext[ExpansionSpec, VectorsPlan], directory: Path, built: BuiltModel
    ) -> NewModel:
        model = super().store_model(context, directory, built)
        references.move_into_cache(context.workspace, directory, model.files.artifacts)
        return model


def _list_vector_files(spec: SkipThoughtSpec | ExpansionSpec) -> dict[str, Path]:
    return list_vector_files(spec.vectors, detect_format(spec.vectors, spec.vectors_format)) if spec.vectors else {}


def _stage_vectors(context: StagingContext[SkipThoughtSpec | ExpansionSpec]) -> VectorsPlan:
    """Store the --vectors files, and return a plan that describes them."""
    spec, paths = context.spec, _list_vector_files(context.spec)
    files = {name: context.store_file(path, name) for name, path in paths.items()}
    data = {"sha256": {path.name: files[name].sha256 for name, path in paths.items()}}
    vectors_format = detect_format(spec.vectors, spec.vectors_format) if spec.vectors else None
    return VectorsPlan(files=files, data=data, vectors_format=vectors_format)
