"""The sentence-transformers baseline for `match`: encode both files, search, and write a row for each match."""

import argparse

import pandas as pd
from sentence_transformers import SentenceTransformer, util

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "queries", "corpus", "output"):
    parser.add_argument(name)
parser.add_argument("--batch-size", type=int, default=64)
options = parser.parse_args()

model = SentenceTransformer(options.model)
queries, corpus = pd.read_csv(options.queries), pd.read_csv(options.corpus)
settings = {"batch_size": options.batch_size, "convert_to_tensor": True, "normalize_embeddings": True}
query_vectors = model.encode_query(queries["text"].tolist(), **settings)
corpus_vectors = model.encode_document(corpus["text"].tolist(), **settings)
hits = util.semantic_search(query_vectors, corpus_vectors, top_k=10, score_function=util.dot_score)
matches = pd.DataFrame(
    [(row, rank, hit["score"], hit["corpus_id"]) for row, own in enumerate(hits) for rank, hit in enumerate(own, 1)],
    columns=["row", "rank", "match_score", "match_row"],
)
matches.join(queries, on="row").join(corpus.add_prefix("match_"), on="match_row").to_csv(options.output, index=False)
