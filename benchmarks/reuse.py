"""Time a first night's job, and a second night's with --reuse on the same rows shuffled, of which 1% are new."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SENTMILL, create_argument_parser, read_book_words, run_timed
from comparison import SHORT_WORD_RANGE, generate_text_rows, write_rows
from static import TOPICS, save_static_model

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

COMMANDS = {"embed": (["embed"], "npy"), "topics": (["score", "topics", "--topics", TOPICS], "csv")}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", nargs="+", choices=["transformer", "static"], default=["transformer", "static"])
    parser.add_argument("--jobs", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    new_count = options.rows // 100
    rows = generate_text_rows("embed", read_book_words(options.data), options.rows + new_count, SHORT_WORD_RANGE)
    print("| Model | Job | Rows | First night, s | Second night, s | Ratio | Peak MB |\n" + "| --- " * 7 + "|")
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        order = np.random.default_rng(0).permutation(options.rows)
        nights = [rows[: options.rows], rows[new_count:].take(order)]
        paths = [write_rows(night, directory / f"night-{index}.csv") for index, night in enumerate(nights)]
        warm_up, home = write_rows(rows[:100], directory / "warm.csv"), directory / "home"
        for model_name in options.models:
            model = save_static_model(directory / "model") if model_name == "static" else DEFAULT_ENCODER
            # Its --precision fills the engine cache, and keeps its results from being reused.
            warm_up_flags = ("--model", model, "--precision", "int8", "-o", directory / f"{model_name}.npy")
            run_timed(*SENTMILL, "embed", warm_up, *warm_up_flags, home=home)
            for job in options.jobs:
                command, extension = COMMANDS[job]
                flags = ("--model", model, "-o", directory / f"out.{extension}", "--overwrite", "--json")
                first, second = (
                    run_timed(*SENTMILL, *command, path, *flags, *reuse, home=home, watch_memory=True)
                    for path, reuse in zip(paths, ([], ["--reuse"]), strict=True)
                )
                assert second.json_output["rows"]["reused"] == options.rows - new_count
                memory = f"{first.peak_private_bytes / 1e6:,.0f}; {second.peak_private_bytes / 1e6:,.0f}"
                figures = f"{first.seconds:.1f} | {second.seconds:.1f} | {second.seconds / first.seconds:.3f}"
                print(f"| {model_name} | {job} | {options.rows:,} | {figures} | {memory} |", flush=True)
                run_timed(*SENTMILL, "jobs", "rm", first.json_output["id"], second.json_output["id"], home=home)


if __name__ == "__main__":
    main()
