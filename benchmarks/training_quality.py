"""Train each model through the command line, then measure it once on its data set's test split."""

from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, run_timed

SICK = "--text sentence_A --text sentence_B --label entailment_judgment"
# For each case: the training arguments, the evaluation arguments and the metrics to print. {} is the data directory.
CASES = {
    "banking77": ("topics {}/banking77/train.csv", "{}/banking77/test.csv", "accuracy macro_f1"),
    "banking77-adapt": ("topics {}/banking77/train.csv --adapt", "{}/banking77/test.csv", "accuracy macro_f1"),
    "banking77-frozen": ("topics {}/banking77/train.csv --frozen", "{}/banking77/test.csv", "accuracy macro_f1"),
    "goemotions": (
        "topics {}/goemotions/train.tsv.gz --valid {}/goemotions/dev.tsv --no-header --text 1 --label 2"
        " --label-separator , --label-names {}/goemotions/emotions.txt",
        "{}/goemotions/test.tsv --no-header",
        "macro_f1 micro_f1",
    ),
    "mrpc": ("relevance {}/mrpc/msr_paraphrase_train.txt", "{}/mrpc/msr_paraphrase_test.txt", "accuracy f1"),
    "sick": (
        f"relevance {{}}/sick/SICK_train.txt {SICK} --positive ENTAILMENT",
        f"{{}}/sick/SICK_test_annotated.txt {SICK}",
        "f1 precision recall",
    ),
    "sick-nli": (
        f"relevance {{}}/sick/SICK_train.txt {SICK} --positive ENTAILMENT --model cross-encoder/nli-MiniLM2-L6-H768",
        f"{{}}/sick/SICK_test_annotated.txt {SICK}",
        "f1 precision recall",
    ),
    "wikiqa": (
        "relevance {}/wikiqa/WikiQA-train.txt.gz --valid {}/wikiqa/WikiQA-dev.txt --no-header"
        " --model cross-encoder/ms-marco-MiniLM-L6-v2 --imbalance none",
        "{}/wikiqa/WikiQA-test.txt --no-header",
        "map mrr f1",
    ),
}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--home", type=Path, help="keep the models in this SENTMILL_HOME")
    options = parser.parse_args()
    print("| Case | Minutes | Test | Validation | Calibration error on test |\n| --- | ---: | --- | --- | ---: |")
    with TemporaryDirectory() as scratch:
        home = options.home or Path(scratch)
        for name in options.only:
            training, test, metric_names = (
                [word.format(options.data) for word in template.split()] for template in CASES[name]
            )
            run = run_timed(*SENTMILL, "train", *training, "--name", name, "--json", home=home)
            test_metrics = run_timed(*SENTMILL, "evaluate", name, *test, "--json", home=home).json_output["metrics"]
            formatted = (
                ", ".join(f"{key} {metrics[key]:.3f}" for key in metric_names)
                for metrics in (test_metrics, run.json_output["metrics"])
            )
            cells = (name, f"{run.seconds / 60:.1f}", *formatted, f"{test_metrics['calibration_error']:.3f}")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
