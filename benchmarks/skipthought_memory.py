"""Peak memory, excluding the page cache, for a growing corpus and a generated file of millions of word vectors.

Ten million vectors need 45 GB in the temporary directory: the file, its staged copy and the model.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SENTMILL, Run, create_argument_parser, run_timed

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.lexicon import Lexicon
from sentmill.jobs.kinds.skipthought.documents import find_documents

DIMENSION, DISTINCT_VECTOR_COUNT = 300, 50_000


def write_vectors(path: Path, known_words: list[str], word_count: int) -> None:
    """Write a word2vec binary file. `known_words` come last, so that the whole file must be read to find them."""
    vectors = [
        row.tobytes()
        for row in np.random.default_rng(0).standard_normal((DISTINCT_VECTOR_COUNT, DIMENSION), np.float32)
    ]
    with path.open("wb") as file:
        file.write(b"%d %d\n" % (word_count, DIMENSION))
        for index in range(word_count):
            word = f"word{index}" if index < word_count - len(known_words) else known_words[word_count - 1 - index]
            file.write(word.encode() + b" " + vectors[index % DISTINCT_VECTOR_COUNT])


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--copies", type=int, default=20, help="copies of the books in the large corpus")
    parser.add_argument("--words", type=int, default=10_000_000)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        scratch = Path(directory)

        def run_sentmill(*arguments: object) -> Run:
            return run_timed(*SENTMILL, *arguments, home=scratch / "home", watch_memory=True)

        def print_memory(label: str, run: Run) -> None:
            print(f"{label}: {run.peak_private_bytes / 1e6:,.0f} MB, {run.seconds:.0f} s.", flush=True)

        for copies in (1, options.copies):
            (books := scratch / f"books-{copies}").mkdir()
            for index, book in enumerate(find_documents([options.data / "gutenberg"]) * copies):
                (books / f"{index}.txt").write_bytes(book.read_bytes())
            run = run_sentmill("train", "skipthought", books, "--name", "m", "--epochs", 0, "--json")
            print_memory(f"Preparing {run.json_output['metrics']['data']['sentences']:,} sentences", run)

        run_sentmill("models", "export", "m", scratch / "small")
        write_vectors(scratch / "vectors.bin", list(Lexicon(scratch / "small").iterate_words()), options.words)
        run = run_sentmill("expand", "m", "--vectors", scratch / "vectors.bin", "--name", "large", "--json")
        print_memory(f"Expanding to {run.json_output['metrics']['coverage']['words_after']:,} words", run)
        (scratch / "vectors.bin").unlink()

        (scratch / "pairs.csv").write_text(f"first,second\nthe word7 ran,the word{options.words // 2} ran\n")
        score = ("score", "relatedness", scratch / "pairs.csv", "--model", "large", "-o", scratch / "out.csv")
        for ordinal in ("first", "second"):
            print_memory(f"The whole {ordinal} scoring command", run_sentmill(*score, "--overwrite"))
        run_sentmill("models", "export", "large", scratch / "large")
        started = time.perf_counter()
        Model(scratch / "large", scratch, Device("cpu", 1)).run([("the word7 ran",)], "fp32")
        print(f"Opening it and encoding a sentence: {time.perf_counter() - started:.2f} s.")


if __name__ == "__main__":
    main()
