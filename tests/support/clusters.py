"""A static encoder whose word vectors form one cluster for each topic, and texts of those words."""

import json
import random

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

TOPICS = ["cards", "loans", "travel", "weather"]
_WORDS = {topic: [f"{topic}{index}" for index in range(60)] for topic in [*TOPICS, "other"]}


def save_cluster_encoder(directory, noise=3.0):
    rng, vocabulary = np.random.default_rng(0), ["[UNK]", *(word for words in _WORDS.values() for word in words)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    centers = np.vstack([np.zeros(32), rng.normal(size=(len(_WORDS), 32)).repeat(60, 0)])
    directory.mkdir()
    tokenizer.save(str(directory / "tokenizer.json"))
    save_file(
        {"embeddings": (centers + noise * rng.normal(size=centers.shape)).astype("f")}, directory / "model.safetensors"
    )
    (directory / "config.json").write_text(json.dumps({"model_type": "model2vec"}))
    return directory


def generate_rows(count, seed=0, topics=TOPICS, word_count=3):
    """Return `count` (text, label) rows, whose labels cycle through `topics`."""
    rng = random.Random(seed)
    labels = (topics[index % len(topics)] for index in range(count))
    return [(" ".join(rng.sample(_WORDS[label], word_count)), label) for label in labels]
