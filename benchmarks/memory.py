"""Peak memory of the whole `embed` command, with its child, as the input grows. Every row is distinct."""

import csv
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_distinct_sentences, run_timed


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    texts = read_distinct_sentences(options.data, 50_000)
    print("| Rows | Peak resident MB | Seconds | Rows/s |\n| ---: | ---: | ---: | ---: |")
    with TemporaryDirectory() as scratch:
        source, output, home = (Path(scratch, name) for name in ("texts.csv", "out.parquet", "home"))
        # The first run only fills the model cache, which takes more memory than scoring.
        for run_index, row_count in enumerate([5000, *options.rows]):
            with source.open("w", newline="") as file:
                numbered = ((row, f"{texts[row % len(texts)]} {row // len(texts)}") for row in range(row_count))
                csv.writer(file).writerows([("id", "text"), *numbered])
            result = run_timed(*SENTMILL, "embed", source, "-o", output, "--overwrite", home=home, watch_memory=True)
            if run_index:
                rate = row_count / result.seconds
                print(
                    f"| {row_count:,} | {result.peak_bytes / 1e6:,.0f} | {result.seconds:.0f} | {rate:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
