"""The queries that a child process answers. Each result is the object that the command's `--json` prints."""

from sentmill.jobs.core.calls import ChildFunction, LocalModel
from sentmill.storage.records import Json, Record


class NeighborsQuery(Record):
    model: LocalModel
    word: str
    top_k: int


class SplitWordsQuery(Record):
    model: LocalModel
    word_counts: list[tuple[str, int]]
    top_k: int


class ComparisonQuery(Record):
    model: LocalModel
    texts: tuple[str, str]


FIND_NEIGHBORS = ChildFunction("sentmill.jobs.inspection.entrypoints:find_neighbors", NeighborsQuery, Json)
FIND_SPLIT_WORDS = ChildFunction("sentmill.jobs.inspection.entrypoints:find_split_words", SplitWordsQuery, Json)
COMPARE_TEXTS = ChildFunction("sentmill.jobs.inspection.entrypoints:compare_texts", ComparisonQuery, Json)
