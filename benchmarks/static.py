"""Time `embed` and `score topics` with a static model against a model2vec script, file to file, per format."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet
from common import PEERS, SENTMILL, create_argument_parser, describe_timeline, read_book_words, run_timed
from comparison import SHORT_WORD_RANGE, generate_text_rows, write_rows
from model2vec import StaticModel
from tokenizers import Tokenizer

from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.models import hub
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

TOPICS = "love,war,money,family,travel,food,weather,crime,religion,animals"
DIMENSION = 128


def save_static_model(directory: Path) -> Path:
    """Save a model with random vectors, because speed does not depend on their values."""
    tokenizer = Tokenizer.from_file(str(hub.download_model(DEFAULT_ENCODER) / "tokenizer.json"))
    tokenizer.no_padding()
    vectors = np.random.default_rng(0).standard_normal((tokenizer.get_vocab_size(), DIMENSION), np.float32)
    StaticModel(vectors, tokenizer, normalize=True).save_pretrained(directory)
    return directory


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet", "jsonl"])
    options = parser.parse_args()
    rows = generate_text_rows("embed", read_book_words(options.data), options.rows, SHORT_WORD_RANGE)
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        home, model = directory / "home", save_static_model(directory / "model")
        write_rows(rows, directory / "in.csv")
        pyarrow.parquet.write_table(rows, directory / "in.parquet")
        rows.to_pandas().to_json(directory / "in.jsonl", orient="records", lines=True)
        warm_up = write_rows(rows[:100], directory / "warm.csv")
        run_timed(*SENTMILL, "embed", warm_up, "--model", model, "-o", directory / "warm.npy", home=home)
        print("| Job | Input | model2vec s | Sentmill s | Ratio | Peak MB | Phases |\n" + "| --- " * 7 + "|")
        for extension in options.formats:
            for command, suffix, topics in (
                (["embed"], "npy", []),
                (["score", "topics"], extension, ["--topics", TOPICS]),
            ):
                source, peer_output, output = (
                    directory / name for name in (f"in.{extension}", f"peer.{suffix}", f"out.{suffix}")
                )
                peer = run_timed(
                    sys.executable, PEERS / "static.py", model, source, peer_output, *topics, watch_memory=True
                )
                flags = ("--model", model, "-o", output, "--json", *topics)
                run = run_timed(*SENTMILL, *command, source, *flags, home=home, watch_memory=True)
                if suffix == "npy":
                    assert compute_cosines(np.load(output), np.load(peer_output)).mean() > 0.999
                memory = f"{peer.peak_private_bytes / 1e6:,.0f}; {run.peak_private_bytes / 1e6:,.0f}"
                cells = (f"{peer.seconds:.1f}", f"{run.seconds:.1f}", f"{run.seconds / peer.seconds:.2f}", memory)
                print(
                    f"| {command[-1]} | {extension} | {' | '.join(cells)} | {describe_timeline(run, home)} |",
                    flush=True,
                )
                output.unlink()
                peer_output.unlink()


if __name__ == "__main__":
    main()
