"""The child-process entry point of a surgery job. It reads a model and edits, and writes a new model directory."""

import json
import time
from pathlib import Path

from sentmill.jobs.core.calls import LocalModel
from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model_cache import load_sample_pairs
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.surgery.edit_plan import EditPlan
from sentmill.jobs.kinds.surgery.edits import Edit
from sentmill.jobs.kinds.surgery.effects import describe_changes
from sentmill.jobs.kinds.surgery.model_files import load_vocabulary, read_embedding_matrix, write_model
from sentmill.jobs.kinds.surgery.payloads import APPLY_EDITS, SurgeryRequest
from sentmill.jobs.kinds.surgery.spec import MAX_FITTED_BY_DEFAULT
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.storage.errors import InputError

REPORT_FILE = "surgery.json"
# The ledger stores the descriptions of this many edits. `REPORT_FILE` has all of them.
_MAX_EDITS_IN_METRICS = 200


@APPLY_EDITS.implement
def apply_edits(request: SurgeryRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    spec, directory = request.spec, request.output_path
    edits = [Edit(**edit) for edit in json.loads(request.files["edits"].read_bytes())]
    model_config, vocabulary, source_matrix = load_editable_model(request.model)

    started_at = time.perf_counter()
    edit_plan = EditPlan(vocabulary, edits, spec.reuse_slots)
    matrix = edit_plan.apply(source_matrix, directory.with_name("table"))
    blended_at = time.perf_counter()
    meanings, notes = _select_terms_to_fit(edit_plan, spec.fit)
    fit_metrics = _fit_terms(model_config, edit_plan, matrix, meanings, device, progress)
    fitted_at = time.perf_counter()
    write_model(model_config, directory, source_matrix, matrix, edit_plan.after, has_new_words=bool(edit_plan.new_rows))
    _verify_tokenizer(directory, directory.with_name("cache"), edit_plan)
    written_at = time.perf_counter()
    changes = describe_changes(edit_plan, source_matrix, matrix, fit_metrics, progress.send_heartbeat)
    (directory / REPORT_FILE).write_text(json.dumps(changes, ensure_ascii=False), encoding="utf-8")

    seconds = {
        "applying": blended_at - started_at,
        "fitting": fitted_at - blended_at,
        "saving": written_at - fitted_at,
        "reporting": time.perf_counter() - written_at,
    }
    summary = {
        "edits": len(changes),
        "added": len(edit_plan.new_rows),
        "replaced": len({change.rows[0] for change in edit_plan.changes if not change.is_new}),
        "fitted": len(fit_metrics),
        "rows_before": len(source_matrix),
        "rows_after": len(matrix),
        "seconds": {name: round(value, 2) for name, value in seconds.items()},
    }
    return BuiltModel({"surgery": summary, "edits": changes[:_MAX_EDITS_IN_METRICS]}, notes)


def load_editable_model(model: LocalModel) -> tuple[ModelConfig, Vocabulary, Floats]:
    model_config = read_model_config(model.directory, model.name)
    return model_config, load_vocabulary(model_config, model.cache_directory), read_embedding_matrix(model_config)


def _select_terms_to_fit(edit_plan: EditPlan, fit_option: bool | None) -> tuple[dict[int, list[int]], list[str]]:
    """Return the token IDs of each multi-token meaning to fit, keyed by the term's row, and notes for the user."""
    meanings: dict[int, list[int]] = {}
    for change in edit_plan.changes:
        # An earlier term inside a meaning expands to that term's meaning.
        pieces = [piece for token in change.meaning for piece in meanings.get(token, [token])]
        meanings.pop(change.rows[0], None)
        should_fit = change.edit.in_glossary if fit_option is None else fit_option
        # Skip a word that occurs in its own meaning: the target would change with the fitted vector.
        if should_fit and len(pieces) > 1 and change.edit.norm != "unit" and {*pieces}.isdisjoint(change.rows):
            meanings[change.rows[0]] = pieces
    if fit_option is None and len(meanings) > MAX_FITTED_BY_DEFAULT:
        note = f"{len(meanings):,} terms have meanings of several tokens, and are only blended."
        return {}, [f"{note} --fit brings them closer to their meanings, and takes far longer."]
    return meanings, []


def _fit_terms(
    model_config: ModelConfig,
    edit_plan: EditPlan,
    matrix: Floats,
    meanings: dict[int, list[int]],
    device: Device,
    progress: ProgressReporter,
) -> dict[int, dict[str, float]]:
    if not meanings:
        return {}
    from sentmill.jobs.kinds.surgery.fitting import EmbeddingFitter  # Blends need no torch.

    fit_metrics = EmbeddingFitter(model_config, edit_plan.after, matrix, device).fit(meanings, progress)
    for change in edit_plan.changes:
        matrix[change.rows] = matrix[change.rows[0]]
    return fit_metrics


def _verify_tokenizer(directory: Path, cache_directory: Path, edit_plan: EditPlan) -> None:
    """Raise `InputError` if the saved tokenizer differs from the edited one.

    transformers rebuilds a tokenizer when loading it, which can discard saved changes.
    """
    if not edit_plan.new_rows:
        return
    reloaded = load_vocabulary(read_model_config(directory, "the edited model"), cache_directory)
    for change in edit_plan.changes:
        if reloaded.get_word_rows(change.edit.word) != change.rows:
            raise change.edit.create_error("the saved tokenizer does not encode it as one token. Delete the edit.")
    if any(
        reloaded.encode_text(text) != edit_plan.after.encode_text(text) for pair in load_sample_pairs() for text in pair
    ):
        raise InputError("Saving this tokenizer changes how it encodes unedited words. Choose another model.")
