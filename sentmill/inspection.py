"""Queries about a model that run synchronously in a child process, without a job."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sentmill.formatting import sanitize_text
from sentmill.jobs.core.calls import ChildFunction, LocalModel, RequestT
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inspection.payloads import COMPARE_TEXTS, FIND_NEIGHBORS, ComparisonQuery, NeighborsQuery
from sentmill.jobs.models import references
from sentmill.jobs.models.naming import format_model_name
from sentmill.options import StrPath
from sentmill.paths import convert_model_reference
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.records import Json
from sentmill.workers.execution.hardware import count_cores
from sentmill.workers.execution.supervisor import ChildProcess, call_children
from sentmill.workspaces import get_workspace

ModelQuery = Callable[[ChildFunction[RequestT, Json], StrPath, Callable[[LocalModel], RequestT]], Json]


def find_neighbors(model: StrPath, word: str, *, top_k: int = 10) -> dict[str, Any]:
    """Return the `pieces` of `word`, and the `top_k` tokens nearest to it by cosine as `neighbors`."""
    validate_top_k(top_k)
    build_query = partial(NeighborsQuery, word=_validate_text(word), top_k=top_k)
    with open_model_query() as query_model:
        return query_model(FIND_NEIGHBORS, model, build_query)


def compare_texts(model: StrPath, first: str, second: str, *, against: StrPath | None = None) -> dict[str, Any]:
    """Return how `model` tokenizes and scores two texts. The key `against` holds the same for a second model."""
    build_query = partial(ComparisonQuery, texts=(_validate_text(first), _validate_text(second)))
    with open_model_query() as query_model:
        result = query_model(COMPARE_TEXTS, model, build_query)
        return result if against is None else result | {"against": query_model(COMPARE_TEXTS, against, build_query)}


@contextmanager
def open_model_query() -> Iterator[ModelQuery[Any]]:
    """Yield a callable that runs a function of `jobs.inspection.entrypoints` on a model in a child process."""

    def query_model(
        function: ChildFunction[Any, Json], model: StrPath, build_query: Callable[[LocalModel], Any]
    ) -> Json:
        workspace, reference = get_workspace(), convert_model_reference(model)
        resolved, model_config = references.resolve_existing_model(workspace, reference)
        cache = references.get_engine_cache_directory(workspace) / resolved.digest
        request = build_query(LocalModel(reference, model_config.directory, cache))
        try:
            result = call_children([child], function, request, lambda _: None, lambda: None)
        except SentmillError as error:
            raise InputError(str(error)) from None
        return {"model": format_model_name(resolved)} | result

    with (
        TemporaryDirectory() as directory,
        closing(ChildProcess(Device("cpu", count_cores()), Path(directory))) as child,
    ):
        child.start()  # The child imports its libraries while the model is resolved.
        yield query_model


def validate_top_k(top_k: int) -> None:
    if not isinstance(top_k, int) or top_k < 1:
        raise InputError(f"`top_k` cannot be {top_k!r}. Pass an integer, 1 or more.")


def _validate_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{sanitize_text(text)!r} is not valid UTF-8. Check the terminal's encoding.") from None
    return text.strip()
