"""MRPC and TREC test results of logistic regressions over frozen encoders, as in Kiros et al. (2015)."""

from pathlib import Path

from classification_data import enter_temporary_home, read_splits
from common import create_argument_parser, read_columns

import sentmill
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER


def read_mrpc(path: Path) -> list[tuple[str, str, str]]:
    labels, _, _, first, second = read_columns(path)
    return list(zip(first, second, labels, strict=True))


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_ENCODER], help="registered names, directories or Hub ids")
    parser.add_argument("--rows", type=int, help="use only the first rows of each split")
    parser.add_argument("--home", type=Path, help="the SENTMILL_HOME in which the encoders are registered")
    options = parser.parse_args()
    mrpc = [read_mrpc(options.data / f"mrpc/msr_paraphrase_{split}.txt")[: options.rows] for split in ("train", "test")]
    trec = [rows[: options.rows] for rows in read_splits(options.data, "trec")]
    models = {name: Path(name).absolute() if Path(name).is_dir() else name for name in options.models}
    print("| Encoder | MRPC accuracy | MRPC F1 | TREC accuracy |\n| --- | ---: | ---: | ---: |")
    with enter_temporary_home(options.home):
        for name, model in models.items():
            cells = []
            for train, (train_rows, test_rows), metric_names in (
                (sentmill.train_relevance, mrpc, ("accuracy", "f1")),
                (sentmill.train_topics, trec, ("accuracy",)),
            ):
                train(train_rows, name="transfer", model=model, frozen=True, skip_baseline_check=True, progress=False)
                metrics = sentmill.evaluate_model("transfer", test_rows, progress=False).metrics
                cells += [f"{metrics[metric]:.3f}" for metric in metric_names]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
