"""BERTopic with its defaults, from a CSV file to a CSV file."""

import argparse

import numpy as np
import pandas as pd
from bertopic import BERTopic
from sentence_transformers import SentenceTransformer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("input")
parser.add_argument("output")
parser.add_argument("--vectors", help="a .npy file of the texts' vectors, which are otherwise computed")
parser.add_argument("--count", type=int, help="add columns for this topic count, and for assigned outliers")
options = parser.parse_args()

table = pd.read_csv(options.input, keep_default_na=False)
texts = table["text"].tolist()
vectors = np.load(options.vectors) if options.vectors else SentenceTransformer(options.model).encode(texts)
topic_model = BERTopic()
if options.count:  # A seed makes UMAP single-threaded, so timing runs have none.
    topic_model.umap_model.random_state = 0
table["topic"], table["topic_score"] = topic_model.fit_transform(texts, vectors)
if options.count:
    table["assigned"] = topic_model.reduce_outliers(
        texts, topic_model.topics_, strategy="embeddings", embeddings=vectors
    )
    topic_model.reduce_topics(texts, options.count + 1)  # The outliers count as a topic.
    table["counted"] = topic_model.topics_
    table["counted_assigned"] = topic_model.reduce_outliers(
        texts, topic_model.topics_, strategy="embeddings", embeddings=vectors
    )
table.to_csv(options.output, index=False)
