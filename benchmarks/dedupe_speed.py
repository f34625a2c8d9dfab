"""Time `dedupe`, file to file: at several sizes, on inputs that could become quadratic, and against a peer."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.csv
from common import (
    PEERS,
    SENTMILL,
    create_argument_parser,
    get_child_cpu_seconds,
    read_book_words,
    read_columns,
    run_timed,
)

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

TEMPLATE = "Your order {} of {} items has been shipped and will arrive within a week."
PLANTED_EVERY = 10


def generate_texts(kind: str, words: list[str], row_count: int) -> list[str]:
    """Return texts in which every tenth row repeats an earlier one, with two letters of its longest word swapped."""
    rng, texts = random.Random(0), []

    def sample_phrase(length: int) -> str:
        start = rng.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    for row in range(row_count):
        if kind == "identical":
            texts.append(TEMPLATE.format(1, 2))
        elif row % PLANTED_EVERY == PLANTED_EVERY - 1:
            text = texts[rng.randrange(row) // PLANTED_EVERY * PLANTED_EVERY]
            word = max(filter(str.isalpha, text.split()), key=len, default="word")
            texts.append(text.replace(word, word[:1] + word[1:3][::-1] + word[3:], 1))
        elif kind == "template":
            texts.append(TEMPLATE.format(1_000_000 + row, rng.randint(2, 9)))
        elif kind == "overlapping":
            texts.append(sample_phrase(rng.randint(8, 20)))
        else:
            texts.append(" ".join(sample_phrase(rng.randint(3, 7)) for _ in range(3)))
    return texts


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000])
    parser.add_argument(
        "--kinds", nargs="+", default=["prose"], choices=["prose", "overlapping", "template", "identical"]
    )
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--peers", type=Path, help="the Python of the peers' environment, to time paraphrase_mining")
    options = parser.parse_args()
    words = read_book_words(options.data)
    print("| Input | Rows | Program | Seconds | CPU seconds | Peak MB | Planted rows found | Other rows marked |")
    print("| --- " * 8 + "|")
    with TemporaryDirectory() as scratch:
        source, output, home = (Path(scratch, name) for name in ("in.csv", "in.out.csv", "home"))
        commands = {"Sentmill": (*SENTMILL, "dedupe", source, "--model", options.model, "-o", output)}
        if options.peers:
            peer = (options.peers, PEERS / "dedupe.py", "sentence-transformers")
            commands["paraphrase_mining"] = (*peer, source, "--model", options.model)
        pyarrow.csv.write_csv(pa.table({"text": generate_texts("prose", words, 100)}), source)
        run_timed(*commands["Sentmill"], home=home)  # Fills the model's cache.
        for kind, row_count in ((kind, row_count) for kind in options.kinds for row_count in options.rows):
            pyarrow.csv.write_csv(pa.table({"text": generate_texts(kind, words, row_count)}), source)
            for name, command in commands.items():
                output.unlink()
                cpu_seconds = get_child_cpu_seconds()
                run = run_timed(*command, home=home, watch_memory=True)
                cpu_seconds = get_child_cpu_seconds() - cpu_seconds
                is_marked = [bool(row) for row in read_columns(output)[1]]
                planted = is_marked[PLANTED_EVERY - 1 :: PLANTED_EVERY]
                costs = f"{run.seconds:.1f} | {cpu_seconds:.1f} | {run.peak_bytes / 1e6:,.0f}"
                found = f"{sum(planted) / len(planted):.3f} | {sum(is_marked) - sum(planted):,}"
                print(f"| {kind} | {row_count:,} | {name} | {costs} | {found} |", flush=True)


if __name__ == "__main__":
    main()
