"""Compare students with their DistilBERT teachers: test accuracy, and the speed of the whole scoring command.

Each student is trained on the texts of its teacher's training split, without their labels.
"""

from itertools import permutations
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pyarrow as pa
from common import SENTMILL, Run, create_argument_parser, read_columns, run_timed
from comparison import write_rows

# Task, training and test files, text columns by position, and students.
CASES = {
    "banking77": ("topics", "banking77/train.csv", "banking77/test.csv", [1], ["transformer", "static"]),
    "mrpc": ("relevance", "mrpc/msr_paraphrase_train.txt", "mrpc/msr_paraphrase_test.txt", [4, 5], ["transformer"]),
}


def generate_rows(texts: list[list[str]], row_count: int) -> pa.Table:
    """Return `row_count` test rows, made distinct by swapping two words so that deduplication skips none."""
    rng, rows = Random(0), {}
    while len(rows) < row_count:
        first, *others = (column[row] for row in [rng.randrange(len(texts[0]))] for column in texts)
        words = first.split()
        for first_index, second_index in rng.sample([*permutations(range(len(words)), 2)], len(words) > 1):
            words[first_index], words[second_index] = words[second_index], words[first_index]
        rows[" ".join(words), *others] = None
    return pa.table({f"text{index}": column for index, column in enumerate(zip(*rows, strict=True))})


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--home", type=Path, help="a SENTMILL_HOME in which models are stored and reused")
    parser.add_argument("--words", type=int, default=1_200_000, help="approximate word count of the scored file")
    options = parser.parse_args()
    print("| Data | Model | Test accuracy | Held-out agreement | Rows | Engine | Rows/s | Against the teacher |")
    print("| --- | --- | ---: | ---: | ---: | --- | ---: | ---: |")
    with TemporaryDirectory() as scratch:

        def run_sentmill(*arguments: object) -> Run:
            return run_timed(*SENTMILL, *arguments, "--json", home=options.home or Path(scratch))

        registered_names = {model["name"] for model in run_sentmill("models", "list").json_output}
        for teacher in options.only:
            task, train, test, positions, students = CASES[teacher]
            text_options = [word for position in positions for word in ("--text", position)]
            training_commands = {teacher: ("train", task, options.data / train)} | {
                f"{teacher}-{kind}": (
                    "distill",
                    teacher,
                    "--texts",
                    options.data / train,
                    *text_options,
                    "--student",
                    kind,
                )
                for kind in students
            }
            texts = [read_columns(options.data / test)[position - 1] for position in positions]
            words_per_row = sum(len(text.split()) for column in texts for text in column) / len(texts[0])
            rows = generate_rows(texts, int(round(options.words / words_per_row, -3)))
            source, output = write_rows(rows, Path(scratch, "in.csv")), Path(scratch, "out.csv")
            rates = []
            for name, training_command in training_commands.items():
                if name not in registered_names:
                    run_sentmill(*training_command, "--name", name)
                # This also fills the model's caches.
                accuracy = run_sentmill("evaluate", name, options.data / test).json_output["metrics"]["accuracy"]
                agreement = run_sentmill("models", "show", name).json_output["metrics"].get("same_labels")
                run = run_sentmill("score", task, source, "--model", name, "-o", output, "--overwrite")
                rates.append(len(rows) / run.seconds)
                cells = (teacher, name, f"{accuracy:.3f}", f"{agreement:.3f}" if agreement else "", f"{len(rows):,}")
                speed = (*run.json_output["ran_on"]["engines"], f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.1f}x")
                print(f"| {' | '.join((*cells, *speed))} |", flush=True)


if __name__ == "__main__":
    main()
