"""The output's rows: a query's cells, the match's rank, score and row, and the corpus row's cells."""

from collections.abc import Sequence

import pyarrow as pa

from sentmill.jobs.corpus.results import OutputTable, collect_types, measure_row_bytes
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.corpus.stored import StoredResults
from sentmill.jobs.data import shards
from sentmill.jobs.matching.payloads import CORPUS, SEARCH, MatchPlan
from sentmill.jobs.matching.spec import MATCH_ROW
from sentmill.storage.tables.columns import normalize_name

_PREFIX = "match_"


class MatchTable(OutputTable):
    def __init__(self, stored: StoredResults, plan: MatchPlan) -> None:
        super().__init__(stored.corpus, stored.results[SEARCH])
        self._matched = Corpus(plan.describe_corpus_shards(stored.results[CORPUS]))
        self._matched_types = collect_types(self._matched.tables, (shards.CELL, shards.SOURCE))
        self._row_bytes += measure_row_bytes(self._matched)

    def _collect_added_types(self) -> dict[str, set[pa.DataType]]:
        return super()._collect_added_types() | {_PREFIX + name: types for name, types in self._matched_types.items()}

    def _map_names(self, stored_names: list[str]) -> dict[str, str]:
        """Name the corpus's columns last, so that one called `score` or `row` gets the `sentmill_` prefix."""
        matched_names = {_PREFIX + name: _PREFIX + name.removeprefix(shards.CELL) for name in self._matched_types}
        names = super()._map_names([name for name in stored_names if name not in matched_names])
        used_names = {*map(normalize_name, names.values())}
        for stored_name, name in matched_names.items():
            while normalize_name(name) in used_names:
                name = f"sentmill_{name}"
            names[stored_name] = name
            used_names.add(normalize_name(name))
        return {name: names[name] for name in stored_names}

    def _read_added_columns(self, results: pa.Table, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        columns, match_rows = super()._read_added_columns(results, names), results[MATCH_ROW]
        selected = [name for name in self._matched_types if _PREFIX + name in names]
        cells = self._matched.take_rows(match_rows.drop_null().to_numpy() - 1, selected)
        if match_rows.null_count and cells.num_columns:
            has_match = match_rows.is_valid().to_numpy()
            cells = cells.take(pa.array(has_match.cumsum() - 1, mask=~has_match))
        for name in selected:
            columns[_PREFIX + name] = cells[name] if name in cells.column_names else pa.nulls(len(results))
        return columns
