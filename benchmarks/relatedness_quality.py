"""Relatedness on SICK: train on the training split, select on the trial split, and evaluate once on test.

Each skip-thought encoder is compared with its untrained counterpart, with and without vocabulary expansion.
"""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, WORD_VECTORS, Run, create_argument_parser, run_timed

SKIP_THOUGHTS = {
    "default": "",
    "best": f"--vectors {{}}/{WORD_VECTORS} --width 2048 --decoder-width 32 --reconstruction 8 --max-length 20"
    " --batch-size 64 --learning-rate 0.002 --epochs 1 --epoch-triples 32000",
    "paper": "--reconstruction 0 --direction uni --pooling last --width 256",
}
PRETRAINED = {"frozen": "", "fine-tune": "--fine-tune"}
COLUMNS = ("--text", "sentence_A", "--text", "sentence_B", "--label", "relatedness_score")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SKIP_THOUGHTS | PRETRAINED, default=SKIP_THOUGHTS | PRETRAINED)
    parser.add_argument("--home", type=Path, help="keep the models in this SENTMILL_HOME")
    options = parser.parse_args()
    data, sick = options.data, options.data / "sick"
    with TemporaryDirectory() as scratch:

        def run_sentmill(*arguments: object) -> Run:
            return run_timed(*SENTMILL, *arguments, "--json", home=options.home or Path(scratch))

        def measure_model(name: str, *flags: str, encoder: Run | None = None) -> None:
            splits = (sick / "SICK_train.txt", "--valid", sick / "SICK_trial.txt")
            run = run_sentmill("train", "relatedness", *splits, *COLUMNS, "--name", f"{name}-sick", *flags)
            test = run_sentmill("evaluate", f"{name}-sick", sick / "SICK_test_annotated.txt").json_output["metrics"]
            metrics = (run.json_output["metrics"]["pearson"], test["pearson"], test["spearman"], test["mse"])
            cells = (name, f"{(encoder or run).seconds / 60:.1f}", *(f"{value:.3f}" for value in metrics))
            print(f"| {' | '.join(cells)} |", flush=True)

        print("| Encoder | Minutes | Trial Pearson | Test Pearson | Spearman | MSE |\n| --- |" + " ---: |" * 5)
        for case, is_trained in product(options.only, (True, False)):
            if case in SKIP_THOUGHTS:
                name = case if is_trained else f"{case}-untrained"
                flags = [word.format(data) for word in SKIP_THOUGHTS[case].split()]
                flags += [] if is_trained else ["--epochs", "0"]
                encoder = run_sentmill("train", "skipthought", data / "gutenberg", "--name", name, *flags)
                run_sentmill("expand", name, "--vectors", data / WORD_VECTORS, "--name", f"{name}-expanded")
                for model in (f"{name}-expanded", name):
                    measure_model(model, "--model", model, encoder=encoder)
            elif is_trained:
                measure_model(case, *PRETRAINED[case].split())


if __name__ == "__main__":
    main()
