"""The model2vec and NumPy baseline for `embed` and `score topics --topics`."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
from model2vec import StaticModel

READERS = {".csv": pyarrow.csv.read_csv, ".jsonl": pyarrow.json.read_json, ".parquet": pyarrow.parquet.read_table}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("input", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--topics")
options = parser.parse_args()

model = StaticModel.from_pretrained(options.model)
table = READERS[options.input.suffix](options.input)
vectors = model.encode(table["text"].to_pylist())
if not options.topics:
    np.save(options.output, vectors)
else:
    topics = options.topics.split(",")
    scores = vectors @ model.encode(topics).T
    table = table.append_column("topic", pa.array(topics).take(scores.argmax(1)))
    table = table.append_column("topic_score", pa.array(scores.max(1)))
    if options.output.suffix == ".jsonl":
        table.to_pandas().to_json(options.output, orient="records", lines=True)
    else:
        (pyarrow.csv.write_csv if options.output.suffix == ".csv" else pyarrow.parquet.write_table)(
            table, options.output
        )
