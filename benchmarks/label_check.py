"""How well `labels check` ranks labels that were changed to a random other one, beside cleanlab on the same vectors."""

import random
from collections import defaultdict
from pathlib import Path

import numpy as np
from classification_data import DATA_SETS, enter_temporary_home, read_splits, write_rows
from common import PEERS, create_argument_parser, read_columns, run_timed
from sklearn.metrics import average_precision_score

import sentmill


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--set", choices=DATA_SETS, default="banking77")
    parser.add_argument("--rows", type=int, help="use a random sample of this many training rows")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", type=Path, help="the Python of the peers' environment")
    parser.add_argument("--home", type=Path, help="keep the jobs and caches in this SENTMILL_HOME")
    options = parser.parse_args()
    rows, peers = read_splits(options.data, options.set)[0], options.peers and options.peers.absolute()
    rows = random.Random(0).sample(rows, options.rows or len(rows))
    names, results = sorted({label for _, label in rows}), defaultdict(list)
    with enter_temporary_home(options.home):
        if peers:
            sentmill.embed_texts([text for text, _ in rows], output="vectors.npy", progress=False)
        for seed in range(options.seeds):
            rng, noisy_rows, is_changed = random.Random(seed), list(rows), np.zeros(len(rows), bool)
            for index in rng.sample(range(len(rows)), len(rows) // 20):
                text, label = rows[index]
                noisy_rows[index], is_changed[index] = (text, rng.choice([n for n in names if n != label])), True
            path = write_rows("noisy.csv", noisy_rows)
            sentmill.check_labels(path, output="checked.csv", overwrite=True, reuse=True, progress=False)
            scores = {"`labels check`": [*map(float, read_columns(Path("checked.csv"))[2])]}
            scores |= run_timed(peers, PEERS / "cleanlab_scores.py", "vectors.npy", path).json_output if peers else {}
            for name, values in scores.items():
                precision = is_changed[np.argsort(values, kind="stable")[: is_changed.sum()]].mean()
                results[name].append((average_precision_score(is_changed, np.negative(values)), precision))
    print("| Method | Average precision | Changed labels among as many lowest scores |\n| --- | ---: | ---: |")
    for name, values in results.items():
        print(f"| {name} | {' | '.join(f'{value:.4f}' for value in np.mean(values, 0))} |")


if __name__ == "__main__":
    main()
