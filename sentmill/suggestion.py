"""The function behind `sentmill surgery --suggest`."""

from typing import Any, Unpack

from sentmill.arguments import CallArguments
from sentmill.inspection import open_model_query, validate_top_k
from sentmill.jobs.inspection.payloads import FIND_SPLIT_WORDS, SplitWordsQuery
from sentmill.jobs.inspection.suggestion import count_words
from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.options import Column, Data, ReadOptions, StrPath, expand_signature
from sentmill.remote import RemoteInputs
from sentmill.storage.errors import InputError
from sentmill.table_files import TableFiles
from sentmill.workspaces import get_workspace

DEFAULT_TOP_K = 50


@expand_signature
def suggest_edits(
    model: StrPath,
    data: Data,
    *,
    text: Column = None,
    top_k: int = DEFAULT_TOP_K,
    **options: Unpack[ReadOptions],
) -> dict[str, Any]:
    """Return, as `words`, the `top_k` most frequent words of `data` that `model` splits into several tokens."""
    validate_top_k(top_k)
    if unexpected := sorted(options.keys() - ReadOptions.__annotations__.keys()):
        raise TypeError(f"suggest_edits() got an unexpected keyword argument {unexpected[0]!r}")
    files = TableFiles(get_workspace())
    arguments = CallArguments(EmbeddingSpec, data, {**options, "text": text}, files, returns_table=False)
    with open_model_query() as query_model:
        try:
            arguments.write_files(key=None)
            inputs = RemoteInputs(EmbeddingSpec, arguments.inputs, arguments.values)
            with inputs.open_snapshots(get_workspace(), key=None):
                word_counts = count_words(inputs.paths, inputs.values)
        except InputError as error:
            raise InputError(files.replace_paths(str(error))) from None
        finally:
            files.remove_files()
        return query_model(FIND_SPLIT_WORDS, model, lambda local: SplitWordsQuery(local, word_counts, top_k))
