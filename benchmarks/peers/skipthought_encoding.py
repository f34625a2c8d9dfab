"""CSV to Parquet with an exported skip-thought encoder, as a padded fp32 PyTorch GRU."""

import argparse
import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from sentmill.jobs.inference.tokenization.lexicon import UNKNOWN, Lexicon, split_words


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "source", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--sort", action="store_true", help="sort rows by length to minimize padding")
    options = parser.parse_args()
    lexicon, weights = Lexicon(options.model), load_file(options.model / "model.safetensors")
    embeddings, word_to_row = (
        torch.tensor(lexicon.vectors),
        {word: row for row, word in enumerate(lexicon.iterate_words())},
    )
    grus = [torch.nn.GRU(embeddings.shape[1], weights["readers.0.weight_hh_l0"].shape[1]) for _ in range(2)]
    for index, gru in enumerate(grus):
        gru.load_state_dict({name: weights[f"readers.{index}.{name}"] for name in gru.state_dict()})
    with options.source.open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    ids = [[word_to_row.get(word.lower(), UNKNOWN) for word in split_words(text)] for text in texts]
    thoughts, lengths = torch.empty(len(texts), 4 * gru.hidden_size), torch.tensor([*map(len, ids)])
    for rows in (lengths.argsort() if options.sort else torch.arange(len(ids))).split(options.batch_size):
        is_word, pooled = (torch.arange(lengths[rows].max())[:, None] < lengths[rows])[..., None], []
        for gru, direction in zip(grus, (1, -1), strict=True):
            states = gru(embeddings[pad_sequence([torch.tensor(ids[row][::direction]) for row in rows.tolist()])])[0]
            pooled += [(states * is_word).sum(0) / lengths[rows, None], states.where(is_word, -1).amax(0)]
        thoughts[rows] = torch.cat(pooled, 1)
    embedding = pa.FixedSizeListArray.from_arrays(np.ravel(thoughts.numpy()), thoughts.shape[1])
    pq.write_table(pa.table({"text": texts, "embedding": embedding}), options.output, use_dictionary=False)


if __name__ == "__main__":
    main()
