"""Time 5,000 edits, and compare the edited model's speed with its source's."""

import csv
import random
import re
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_distinct_sentences, run_timed

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

EDIT_COUNT = 5000


def generate_glossary(texts: list[str]) -> list[tuple[str, str]]:
    """Return random terms, each defined by two or three words of `texts`. A tenth extend another term by a word."""
    rng = random.Random(0)
    words = sorted({word for text in texts for word in re.findall(r"\b[a-z]{4,}\b", text)})
    terms = sorted({"".join(rng.sample("bcdfgjkqvxz", 6)) for _ in range(2 * EDIT_COUNT)})[
        : EDIT_COUNT - EDIT_COUNT // 10
    ]
    terms += [f"{term} {rng.choice(words)}" for term in rng.sample(terms, EDIT_COUNT // 10)]
    return [(term, " ".join(rng.sample(words, rng.randint(2, 3)))) for term in terms]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    texts = read_distinct_sentences(options.data, options.rows)
    with TemporaryDirectory() as scratch:
        home, edits, source, output = (Path(scratch, name) for name in ("home", "terms.csv", "in.csv", "out.npy"))
        for path, rows in (
            (edits, [("term", "meaning"), *generate_glossary(texts)]),
            (source, [("text",), *zip(texts)]),
        ):
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(rows)
        surgery = run_timed(
            *SENTMILL, "surgery", options.model, "--edits", edits, "--name", "edited", "--json", home=home
        )
        summary = surgery.json_output["metrics"]["surgery"]
        phases = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in summary["seconds"].items())
        print(f"{summary['edits']:,} edits: {phases}; the whole command {surgery.seconds:.1f} s\n", flush=True)
        runs = {options.model: [], "edited": []}
        for _ in range(1 + options.repeats):  # The first round calibrates, and is not counted.
            for model, model_runs in runs.items():
                model_runs.append(
                    run_timed(*SENTMILL, "embed", source, "--model", model, "-o", output, "--json", home=home)
                )
                output.unlink()
        print("| Model | Engine | Rows/s |\n| --- | --- | ---: |")
        for model, (_, *model_runs) in runs.items():
            engines = ", ".join(model_runs[0].json_output["ran_on"]["engines"])
            print(
                f"| {model} | {engines} | {options.rows / statistics.median(run.seconds for run in model_runs):,.0f} |"
            )


if __name__ == "__main__":
    main()
