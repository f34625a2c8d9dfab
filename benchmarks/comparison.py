"""Run one scoring job through Sentmill and through its peers, and print a line for each."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import PEERS, SENTMILL, Run, run_timed

from sentmill.jobs.inference.pooling import compute_cosines

COMMANDS = {"embed": ["embed"]} | {job: ["score", job] for job in ("relatedness", "relevance", "topics")}
HEADER = (
    "| Job | Input | Variant | Rows | Seconds | Rows/s | Speedup | Peak MB | Agreement with fp32 | Notes |\n"
    "| --- | --- | --- | ---: | ---: | ---: | ---: | ---: | --- | --- |"
)
SMALL_ROW_COUNT = 100
# The minimum and maximum number of words per text.
SHORT_WORD_RANGE, LONG_WORD_RANGE = (6, 18), (100, 180)


@dataclass(frozen=True)
class Peer:
    backend: str
    python: Path
    model: str
    # The peer scores 1/`sampling_factor` of a large input, because the whole input would take hours.
    sampling_factor: int
    batch_size: str | None = None

    @classmethod
    def tune(cls, job: str, backend: str, python: Path, model: str, sampling_factor: int, source: Path) -> "Peer":
        """Return a peer with its fastest batch size. The converted model and that size are cached next to `source`."""
        directory = source.with_name(f"{Path(model).name}-{backend}")
        if not (batch_size_path := Path(f"{directory}-{source.stem}.batch")).exists():
            batch_size_path.write_text(
                run_timed(python, PEERS / "score.py", job, backend, model, source, directory, "--tune").stdout
            )
        return cls(
            backend,
            python,
            str(directory) if directory.exists() else model,
            sampling_factor,
            batch_size_path.read_text().split()[-1],
        )


def generate_text_rows(job: str, words: Sequence[str], row_count: int, word_range: tuple[int, int]) -> pa.Table:
    """Return `row_count` rows of distinct word spans. A pair's spans overlap or are close, so that scores vary."""
    rng, seen = random.Random(0), set()
    columns: dict[str, list[str]] = {"text": []} if job in ("embed", "topics") else {"query": [], "passage": []}
    while len(seen) < row_count * len(columns):
        start = rng.randrange(len(words) - 3 * word_range[1])
        starts = (start, start + rng.randint(1, word_range[1]))[: len(columns)]
        texts = [" ".join(words[offset : offset + rng.randint(*word_range)]) for offset in starts]
        if len({*texts} - seen) == len(columns):
            seen.update(texts)
            for column, text in zip(columns.values(), texts, strict=True):
                column.append(text)
    return pa.table(columns)


def write_rows(rows: pa.Table, path: Path) -> Path:
    pyarrow.csv.write_csv(rows, path)
    return path


class Comparison:
    def __init__(self, job: str, model: str, label: str, rows: pa.Table, directory: Path) -> None:
        self._job, self._model, self._label, self._rows, self._directory = job, model, label, rows, directory
        self._output = directory / "out.parquet"
        self._reference: pa.Table | None = None
        # For each variant: its name, row count, run, rows per second, agreement and notes.
        self._results: list[tuple[str, int, Run, float, str, str]] = []

    def build_command(self, row_count: int | None = None) -> list[object]:
        source = write_rows(self._rows[:row_count], self._directory / "in.csv")
        texts = [word for name in self._rows.column_names for word in ("--text", name)]
        options = ["--model", self._model, "-o", self._output, "--overwrite", "--json"]
        return [*SENTMILL, *COMMANDS[self._job], source, *texts, *options]

    def compute_reference(self, python: Path, row_count: int) -> None:
        """Score the first `row_count` rows with the fp32 peer, without timing it."""
        source = write_rows(self._rows[:row_count], self._directory / "in.csv")
        run_timed(python, PEERS / "score.py", self._job, "default", self._model, source, self._output)
        self._format_agreement()

    def run_peer(self, peer: Peer) -> None:
        """Run and record `peer`. The first is the fp32 reference. On a large input, its rate excludes start-up."""
        is_small = len(self._rows) <= SMALL_ROW_COUNT
        row_count = len(self._rows) // (1 if is_small else peer.sampling_factor)
        source = write_rows(self._rows[:row_count], self._directory / "in.csv")
        batch = ("--batch-size", peer.batch_size) if peer.batch_size else ()
        command = (peer.python, PEERS / "score.py", self._job, peer.backend, peer.model, source, self._output, *batch)
        run = run_timed(*command, watch_memory=True)
        seconds = run.seconds if is_small else float(run.stdout.split()[-1])
        notes = f"batches of {run.stdout.split()[-2]}" if batch else ""
        self._results.append(
            (f"peer, {peer.backend}", row_count, run, row_count / seconds, self._format_agreement(), notes)
        )

    def record(self, variant: str, run: Run, notes: str = "") -> None:
        """Record a run of `build_command()`. Its rate is measured over the whole command."""
        notes = "; ".join(filter(None, [*run.json_output["ran_on"]["engines"], notes]))
        self._results.append(
            (variant, len(self._rows), run, len(self._rows) / run.seconds, self._format_agreement(), notes)
        )

    def print_results(self) -> None:
        candidate = next(rate for variant, _, _, rate, _, _ in self._results if not variant.startswith("peer"))
        for variant, rows, run, rate, agreement, notes in self._results:
            speedup = f"{candidate / rate:.1f}x" if variant.startswith("peer") else ""
            memory = f"{run.peak_bytes / 1e6:,.0f}" if run.peak_bytes else ""
            cells = (f"{rows:,}", f"{run.seconds:.1f}", f"{rate:,.0f}", speedup, memory, agreement, notes)
            print(f"| {' | '.join((self._job, self._label, variant, *cells))} |", flush=True)

    def _format_agreement(self) -> str:
        with pyarrow.parquet.ParquetFile(self._output) as file:
            scored = pa.table(next(file.iter_batches(len(self._reference or self._rows))))
        self._output.unlink()
        if self._reference is None:
            self._reference = scored
            return ""

        def read_column_pair(column: str) -> list[np.ndarray]:
            return [np.array(values[column][: len(scored)].to_pylist()) for values in (scored, self._reference)]

        if self._job == "embed":
            return f"cosine {compute_cosines(*read_column_pair('embedding')).mean():.4f}"
        scores = read_column_pair("topic_score" if self._job == "topics" else self._job)
        difference = f"within {abs(scores[0] - scores[1]).mean():.3f}"
        if self._job == "relatedness":
            return difference
        candidate, baseline = (
            read_column_pair("topic") if self._job == "topics" else (values >= 0.5 for values in scores)
        )
        matches = candidate == baseline
        relevant_agreement = (
            f" ({matches[candidate | baseline].mean():.1%} of the relevant)" if self._job == "relevance" else ""
        )
        return f"{matches.mean():.1%} of labels{relevant_agreement}, {difference}"
