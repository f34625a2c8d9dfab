"""Time `discover` and BERTopic from a CSV file to a CSV file, with the same encoder."""

import csv
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from common import PEERS, SENTMILL, create_argument_parser, read_book_words, read_distinct_sentences, run_timed

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

# The public data has about this many distinct sentences. Further rows are spans of books.
_SENTENCE_COUNT = 50_000


def build_texts(data: Path, row_count: int) -> list[str]:
    texts, rng = read_distinct_sentences(data, min(row_count, _SENTENCE_COUNT)), random.Random(0)
    words = read_book_words(data) if row_count > len(texts) else []
    starts = (rng.randrange(len(words)) for _ in range(row_count - len(texts)))
    return texts + [" ".join(words[start : start + rng.randint(6, 20)]) for start in starts]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--identical", action="store_true", help="repeat one text in every row")
    parser.add_argument("--peer-python", type=Path, help="also time BERTopic, with this interpreter")
    options = parser.parse_args()
    texts = ["Where is my parcel?"] * options.rows if options.identical else build_texts(options.data, options.rows)
    print("| Program | Seconds | Peak private memory, MB |\n| --- | ---: | ---: |")
    with TemporaryDirectory() as scratch:
        home, source = Path(scratch), Path(scratch) / "in.csv"
        with source.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
        commands = {"Sentmill": [*SENTMILL, "discover", source, "-o", home / "out.csv", "--model", options.model]}
        if options.peer_python:
            commands["BERTopic"] = [
                options.peer_python,
                "-P",
                PEERS / "discovery.py",
                options.model,
                source,
                home / "peer.csv",
            ]
        for name, command in commands.items():
            run = run_timed(*command, home=home, watch_memory=True)
            print(f"| {name} | {run.seconds:.1f} | {run.peak_private_bytes / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
