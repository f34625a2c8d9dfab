"""Fine-tune an encoder on SciFact's training judgements, and measure dense nDCG@10 over all its documents.

With `--split validation`, a fifth of the training queries are held out and measured instead of the test queries.
Each `--options` is one training, for example `--options "--gpus 1" "--gpus 1 --epochs 5"`.
"""

import csv
import random
import shlex
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SENTMILL, create_argument_parser, read_columns, run_timed
from sklearn.metrics import ndcg_score
from sklearn.preprocessing import normalize

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

Judgements = dict[str, list[str]]


def read_judgements(data: Path, split: str) -> Judgements:
    """Return the relevant document ids, by query text."""
    queries = dict(zip(*read_columns(data / f"scifact/{split}-queries.csv"), strict=True))
    judgements = defaultdict(list)
    for query_id, document_id in zip(*read_columns(data / f"scifact/{split}-judgements.csv"), strict=True):
        judgements[queries[query_id]].append(document_id)
    return judgements


def write_csv(path: Path, header: list[str], rows: list) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def measure_ndcg(model: str, documents: dict[str, str], judgements: Judgements, home: Path) -> float:
    texts = write_csv(home / "texts.csv", ["text"], [*zip([*judgements, *documents.values()])])
    options = "--model", model, "--precision", "fp32", "--overwrite"
    run_timed(*SENTMILL, "embed", texts, "-o", home / "vectors.npy", *options, home=home)
    query_vectors, document_vectors = np.split(normalize(np.load(home / "vectors.npy")), [len(judgements)])
    is_relevant = [[document_id in relevant for document_id in documents] for relevant in judgements.values()]
    return ndcg_score(is_relevant, query_vectors @ document_vectors.T, k=10)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--gpus", type=int, help="passed to every training")
    parser.add_argument("--options", nargs="+", default=[""], help="further options of `train embeddings`")
    parser.add_argument("--home", type=Path, help="keep the models in this SENTMILL_HOME")
    options = parser.parse_args()
    ids, titles, abstracts = read_columns(options.data / "scifact/documents.csv.gz")
    documents = {key: f"{title} {abstract}" for key, title, abstract in zip(ids, titles, abstracts, strict=True)}
    train = read_judgements(options.data, "train")
    if options.split == "test":
        measured = read_judgements(options.data, "test")
        train = {query: relevant for query, relevant in train.items() if query not in measured}
    else:
        measured = {query: train.pop(query) for query in random.Random(0).sample(sorted(train), len(train) // 5)}
    print(f"| Options | Seconds | nDCG@10, {options.split} | In the job: before, after |\n| --- | ---: | ---: | --- |")
    with TemporaryDirectory() as scratch:
        (home := options.home or Path(scratch)).mkdir(exist_ok=True)
        pairs = [(query, documents[document_id]) for query, relevant in train.items() for document_id in relevant]
        command = [*SENTMILL, "train", "embeddings", write_csv(home / "pairs.csv", ["query", "document"], pairs)]
        command += ["--name", "scifact", "--model", options.model, "--json"]
        command += ["--gpus", options.gpus] if options.gpus else []
        for extra_options in options.options:
            run = run_timed(*command, *shlex.split(extra_options), home=home)
            metrics, ndcg = run.json_output["metrics"], measure_ndcg("scifact", documents, measured, home)
            own = f"{metrics['against']['ndcg_at_10']:.3f}, {metrics['ndcg_at_10']:.3f}" if "against" in metrics else ""
            print(f"| {extra_options or 'defaults'} | {run.seconds:.0f} | {ndcg:.3f} | {own} |", flush=True)
        print(f"| not trained | | {measure_ndcg(options.model, documents, measured, home):.3f} | |")


if __name__ == "__main__":
    main()
