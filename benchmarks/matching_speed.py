"""File-to-file time of `match` against sentence-transformers' `semantic_search`, with the same encoder."""

import csv
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import PEERS, SENTMILL, create_argument_parser, read_book_words, run_timed

from sentmill.jobs.kinds.skipthought.documents import find_documents, read_sentences
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER


def read_short_sentences(data: Path, count: int) -> list[str]:
    """Return `count` distinct texts: the books' sentences of 5 to 25 words, then runs of 12 of their words."""
    books = find_documents([data / "gutenberg"])
    sentences = (text for book in books for text in read_sentences(book, "wrapped", None, "en"))
    texts, words = dict.fromkeys(text for text in sentences if 5 <= len(text.split()) <= 25), []
    for offset in range(12):
        if len(texts) < count:
            words = words or read_book_words(data)
            texts |= dict.fromkeys(" ".join(words[start : start + 12]) for start in range(offset, len(words), 12))
    return random.Random(0).sample(list(texts)[:count], count)


def write_texts(path: Path, texts: list[str]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    return path


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the corpus rows")
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--methods", nargs="+", default=["hybrid", "dense"])
    parser.add_argument("--peer-batch-size", type=int, default=64, help="0 skips sentence-transformers")
    parser.add_argument("--identical", action="store_true", help="repeat one text in both files")
    parser.add_argument("--repeat", action="store_true", help="also time a second job, which reuses the corpus")
    arguments = parser.parse_args()
    row_count = arguments.rows + arguments.queries
    texts = ["The same text."] * row_count if arguments.identical else read_short_sentences(arguments.data, row_count)
    print("| Command | Seconds | Search |\n| --- | ---: | --- |")
    with TemporaryDirectory() as scratch:
        queries = write_texts(Path(scratch, "queries.csv"), texts[arguments.rows :])
        corpus = write_texts(Path(scratch, "corpus.csv"), texts[: arguments.rows])
        small, home = write_texts(Path(scratch, "small.csv"), texts[:2]), Path(scratch, "home")
        output = Path(scratch, "out.csv")
        options = "--model", arguments.model, "--text", "text", "-o", output, "--overwrite", "--json"
        run_timed(*SENTMILL, "match", small, small, *options, "--precision", "int8", home=home)  # Prepares the model.
        for method in arguments.methods:
            job_ids = []
            for label in ("", ", again")[: 1 + arguments.repeat]:
                run = run_timed(*SENTMILL, "match", queries, corpus, *options, "--method", method, home=home)
                job_ids.append(run.json_output["id"])
                search = "{method}, recall {recall}".format(**run.json_output["metrics"]["search"])
                print(f"| `match --method {method}`{label} | {run.seconds:.1f} | {search} |", flush=True)
            for job_id in job_ids:  # The next method would reuse the job's vectors.
                run_timed(*SENTMILL, "jobs", "rm", job_id, home=home)
        if arguments.peer_batch_size:
            peer = sys.executable, PEERS / "semantic_search.py", arguments.model, queries, corpus, output
            run = run_timed(*peer, "--batch-size", arguments.peer_batch_size)
            print(f"| `semantic_search` | {run.seconds:.1f} | exact |")


if __name__ == "__main__":
    main()
