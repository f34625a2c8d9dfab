"""Accuracy of `train topics --frozen --augment typos` with 10 rows a class, on clean and on mistyped test texts."""

import random
from pathlib import Path

import numpy as np
from classification_data import Rows, enter_temporary_home, read_splits, sample_per_class
from common import create_argument_parser
from few_labels import measure_accuracy
from nlpaug.augmenter.char import RandomCharAug

import sentmill


def add_other_typos(rows: Rows) -> Rows:
    """Swap two letters or delete one in 30% of the words. The augmentation makes neither kind of typo."""
    random.seed(0)
    np.random.seed(0)
    augmenters = [RandomCharAug(action=action, aug_char_max=1, aug_word_p=0.3) for action in ("swap", "delete")]
    return [(random.choice(augmenters).augment(text)[0], label) for text, label in rows]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--classes", type=int, default=20, help="use the first classes of Banking77, by name")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--home", type=Path, help="keep the models and caches in this SENTMILL_HOME")
    options = parser.parse_args()
    splits = read_splits(options.data, "banking77")
    labels = sorted({label for _, label in splits[0]})[: options.classes]
    pool, test = ([row for row in rows if row[1] in labels] for rows in splits)
    test_sets = test, add_other_typos(test)
    print("| `--augment` | Clean | With typos |\n| --- | ---: | ---: |")
    with enter_temporary_home(options.home):
        for augment in ("none", "typos"):
            accuracies = []
            for seed in range(options.seeds):
                rows = sample_per_class(pool, 10, seed)
                sentmill.train_topics(rows, name="model", frozen=True, augment=augment, seed=seed, progress=False)
                accuracies.append([measure_accuracy("model", test_rows) for test_rows in test_sets])
            print(f"| {augment} | {' | '.join(f'{value:.3f}' for value in np.mean(accuracies, 0))} |", flush=True)


if __name__ == "__main__":
    main()
