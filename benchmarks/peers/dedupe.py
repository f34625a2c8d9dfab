"""The baselines for `dedupe`: semhash, and sentence-transformers' `paraphrase_mining`. Both write `duplicate_of`."""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("library", choices=["semhash", "sentence-transformers"])
parser.add_argument("inputs", type=Path, nargs="+", help="each is written to the same name with the suffix .out.csv")
parser.add_argument("--model", help="default for semhash: its own")
options = parser.parse_args()

model = None
if options.model:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(options.model)


def run_semhash(texts: list[str]) -> list[int | None]:
    from semhash import SemHash

    rows = {text: row for row, text in reversed(list(enumerate(texts, 1)))}
    result = SemHash.from_records(texts, model=model).self_deduplicate()
    kept_rows = {duplicate.record: rows[duplicate.duplicates[0][0]] for duplicate in result.filtered}
    return [kept_rows.get(text) for text in texts]


def run_paraphrase_mining(texts: list[str]) -> list[int | None]:
    from sentence_transformers.util import paraphrase_mining

    kept_rows: list[int | None] = [None] * len(texts)
    pairs = sorted((max(pair), min(pair)) for cosine, *pair in paraphrase_mining(model, texts) if cosine >= 0.9)
    for later, earlier in pairs:
        if kept_rows[later] is None and kept_rows[earlier] is None:
            kept_rows[later] = earlier + 1
    return kept_rows


for path in options.inputs:
    table = pyarrow.csv.read_csv(path)
    kept = (run_semhash if options.library == "semhash" else run_paraphrase_mining)(table["text"].to_pylist())
    pyarrow.csv.write_csv(table.append_column("duplicate_of", pa.array(kept, pa.int64())), path.with_suffix(".out.csv"))
