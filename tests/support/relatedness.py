"""The relatedness scale as the documentation defines it, from sentence-transformers' similarities."""

from importlib import resources

import numpy as np

UNRELATED_TEXTS = resources.files("sentmill.jobs.inference").joinpath("unrelated_texts.txt").read_text().splitlines()


def compute_expected_relatedness(encoder, first_texts, second_texts):
    vectors = encoder.encode(UNRELATED_TEXTS)
    unrelated = encoder.similarity(vectors, vectors).numpy()[np.triu_indices(len(vectors), 1)]
    ceiling = float(encoder.similarity_fn_name == "cosine")
    floor = ceiling - float(f"{(ceiling - np.quantile(unrelated, 0.995)) / 0.75:.3g}")
    floor = 0 if ceiling and np.quantile(unrelated, 0.995) < 0.3 else floor
    first, second = (encoder.encode(list(texts), batch_size=512) for texts in (first_texts, second_texts))
    similarities = encoder.similarity_pairwise(first, second).numpy()
    return 1 + 4 * np.maximum((similarities - floor) / (ceiling - floor), 0.025 * similarities).clip(0, 1)
