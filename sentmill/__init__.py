"""Sentmill's Python API: one function for each command.

Exports are imported on first use, so that commands and child processes load only what they need.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sentmill.corpus import match_texts
    from sentmill.deduplication import dedupe_texts
    from sentmill.diagnostics import run_diagnostics
    from sentmill.discovery import discover_topics
    from sentmill.errors import (
        JobCancelledError,
        JobError,
        JobFailedError,
        JobInterruptedError,
        JobTimeoutError,
        RejectedRowsError,
    )
    from sentmill.inspection import compare_texts, find_neighbors
    from sentmill.job import Job
    from sentmill.job_commands import (
        cancel_job,
        fetch_results,
        get_job,
        get_job_logs,
        list_job_steps,
        list_jobs,
        remove_job,
        resume_job,
        watch_job,
        write_job_report,
    )
    from sentmill.labels import check_labels, select_next_rows
    from sentmill.model_commands import (
        add_model,
        export_model,
        get_model,
        list_models,
        list_promotions,
        promote_model,
        remove_model,
        rollback_model,
        unalias_model,
    )
    from sentmill.scoring import embed_texts, score_relatedness, score_relevance, score_topics
    from sentmill.storage.errors import InputError, SentmillError
    from sentmill.storage.ledger.jobs import UnknownJobError
    from sentmill.suggestion import suggest_edits
    from sentmill.training import (
        apply_surgery,
        distill_model,
        evaluate_model,
        expand_vocabulary,
        train_embeddings,
        train_relatedness,
        train_relevance,
        train_skipthought,
        train_topics,
    )

__all__ = [
    "InputError",
    "Job",
    "JobCancelledError",
    "JobError",
    "JobFailedError",
    "JobInterruptedError",
    "JobTimeoutError",
    "RejectedRowsError",
    "SentmillError",
    "UnknownJobError",
    "add_model",
    "apply_surgery",
    "cancel_job",
    "check_labels",
    "compare_texts",
    "dedupe_texts",
    "discover_topics",
    "distill_model",
    "embed_texts",
    "evaluate_model",
    "expand_vocabulary",
    "export_model",
    "fetch_results",
    "find_neighbors",
    "get_job",
    "get_job_logs",
    "get_model",
    "list_job_steps",
    "list_jobs",
    "list_models",
    "list_promotions",
    "match_texts",
    "promote_model",
    "remove_job",
    "remove_model",
    "resume_job",
    "rollback_model",
    "run_diagnostics",
    "score_relatedness",
    "score_relevance",
    "score_topics",
    "select_next_rows",
    "suggest_edits",
    "train_embeddings",
    "train_relatedness",
    "train_relevance",
    "train_skipthought",
    "train_topics",
    "unalias_model",
    "watch_job",
    "write_job_report",
]

_EXPORTS_BY_MODULE = {
    "sentmill.corpus": ("match_texts",),
    "sentmill.deduplication": ("dedupe_texts",),
    "sentmill.discovery": ("discover_topics",),
    "sentmill.labels": ("check_labels", "select_next_rows"),
    "sentmill.diagnostics": ("run_diagnostics",),
    "sentmill.errors": (
        "JobCancelledError",
        "JobError",
        "JobFailedError",
        "JobInterruptedError",
        "JobTimeoutError",
        "RejectedRowsError",
    ),
    "sentmill.inspection": ("compare_texts", "find_neighbors"),
    "sentmill.job": ("Job",),
    "sentmill.job_commands": (
        "cancel_job",
        "fetch_results",
        "get_job",
        "get_job_logs",
        "list_job_steps",
        "list_jobs",
        "remove_job",
        "resume_job",
        "watch_job",
        "write_job_report",
    ),
    "sentmill.model_commands": (
        "add_model",
        "export_model",
        "get_model",
        "list_models",
        "list_promotions",
        "promote_model",
        "remove_model",
        "rollback_model",
        "unalias_model",
    ),
    "sentmill.scoring": ("embed_texts", "score_relatedness", "score_relevance", "score_topics"),
    "sentmill.suggestion": ("suggest_edits",),
    "sentmill.training": (
        "apply_surgery",
        "distill_model",
        "evaluate_model",
        "expand_vocabulary",
        "train_embeddings",
        "train_relatedness",
        "train_relevance",
        "train_skipthought",
        "train_topics",
    ),
    "sentmill.storage.errors": ("InputError", "SentmillError"),
    "sentmill.storage.ledger.jobs": ("UnknownJobError",),
}

# Hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module_name, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(import_module(module_name), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
