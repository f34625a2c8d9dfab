"""Augment training rows: those of minority classes by word substitution, or all by typos."""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.storage.errors import InputError, summarize_error

ROW_PROBABILITY = 0.4
WORD_PROBABILITY = 0.3
_CANDIDATE_COUNT = 5
_BATCH_SIZE = 32
_WORD = re.compile(r"\w+(?:['’]\w+)*")
# Words whose replacement would break the grammar or reverse the meaning. Words of one or two letters also stay.
_PROTECTED_WORD = re.compile(
    r"the|and|but|not|nor|never|none|nobody|nothing|without|for|from|with|into|are|was|were|been|being|has|have|had"
    r"|does|did|can|cannot|could|may|might|must|shall|should|will|would|you|your|she|her|him|his|its|our|they|them"
    r"|their|this|that|these|those|there|who|what|when|where|which|why|how|all|any|some|.{1,2}|.*[\d'’_].*",
    re.IGNORECASE,
)

# Takes texts and the indices of the words to replace in each, and returns the new texts.
Rewriter = Callable[[Sequence[str], Sequence[list[int]], random.Random], list[str]]


def augment_examples(
    train: Examples, rewrite: Rewriter, seed: int, progress: ProgressCallback = lambda _: None
) -> Examples:
    """Return only the augmented rows, for classes with fewer rows than the mean."""
    rng = random.Random(seed)
    counts = train.count_labels()
    rare_labels = {label for label, count in counts.items() if count < counts.total() / len(counts)}
    sampled = train.take(
        row for row, labels in enumerate(train.labels) if rare_labels & {*labels} and rng.random() < ROW_PROBABILITY
    )
    texts = [text for texts in sampled.inputs for text in texts]
    positions = [
        [
            index
            for index, word in enumerate(_WORD.findall(text))
            if not _PROTECTED_WORD.fullmatch(word) and rng.random() < WORD_PROBABILITY
        ]
        for text in texts
    ]
    results = []
    for start in range(0, len(texts), _BATCH_SIZE):
        results += rewrite(texts[start : start + _BATCH_SIZE], positions[start : start + _BATCH_SIZE], rng)
        progress(len(results) / len(texts))
    rewritten = iter(results)
    copies = Examples([tuple(next(rewritten) for _ in texts) for texts in sampled.inputs], sampled.labels)
    return copies.take(row for row in range(len(copies)) if copies.inputs[row] != sampled.inputs[row])


def add_typos(train: Examples, seed: int, progress: ProgressCallback = lambda _: None) -> Examples:
    """Return a copy of each row, in which some words have one letter replaced by a neighboring key."""
    from nlpaug.augmenter.char import KeyboardAug

    augmenter = KeyboardAug(
        aug_char_max=1,
        aug_word_p=WORD_PROBABILITY,
        include_special_char=False,
        include_numeric=False,
        include_upper_case=False,
    )
    random.seed(seed)  # nlpaug draws from the global generator.
    inputs = []
    for texts in train.inputs:
        inputs.append(tuple(augmenter.substitute(text) for text in texts))
        progress(len(inputs) / len(train))
    return Examples(inputs, train.labels).take(row for row, texts in enumerate(inputs) if texts != train.inputs[row])


def create_synonym_rewriter() -> Rewriter:
    import nltk
    from nlpaug.augmenter.word import SynonymAug

    for package, directory in (("wordnet", "corpora"), ("averaged_perceptron_tagger_eng", "taggers")):
        try:
            nltk.data.find(f"{directory}/{package}/")  # With the final slash, it matches a directory or a zip file.
        except LookupError:
            if not nltk.download(package, quiet=True):
                raise InputError(
                    f"--augment synonyms needs NLTK's {package}, which could not be downloaded. "
                    "Set NLTK_DATA to a directory that contains it, or use --augment masked."
                ) from None

    class IndexedSynonymAug(SynonymAug):
        """nlpaug would replace a fixed fraction of the words, and its own tokenizer breaks up contractions."""

        positions: list[int]

        def _get_aug_idxes(self, tokens: object) -> list[int]:
            return self.positions

    augmenter = IndexedSynonymAug(tokenizer=_WORD.findall, reverse_tokenizer=list)

    def rewrite(texts: Sequence[str], positions: Sequence[list[int]], rng: random.Random) -> list[str]:
        random.seed(rng.random())  # nlpaug draws from the global generator.
        results = []
        for text, augmenter.positions in zip(texts, positions, strict=True):
            words = augmenter.substitute(text) if augmenter.positions else []
            results.append(_replace_words(text, dict(enumerate(words))))
        return results

    return rewrite


def create_masked_rewriter(directory: Path, device: Device) -> Rewriter:
    import torch
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        network, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
            directory, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise ValueError("it has no head that predicts words.")
    except (ValueError, OSError) as error:
        raise InputError(
            f"--augment-model is not a masked language model: {summarize_error(error)} Choose one."
        ) from error
    network.to(device.name).eval()

    @torch.inference_mode()
    def rewrite(texts: Sequence[str], positions: Sequence[list[int]], rng: random.Random) -> list[str]:
        results = []
        batch = list(zip(texts, positions, strict=True))
        masked = [_replace_words(text, dict.fromkeys(indices, tokenizer.mask_token)) for text, indices in batch]
        inputs = tokenizer(masked, padding=True, truncation=True, return_tensors="pt").to(device.name)
        for (text, indices), ids, logits in zip(batch, inputs["input_ids"], network(**inputs).logits, strict=True):
            words, replacements = _WORD.findall(text), {}
            top_token_ids = logits[ids == tokenizer.mask_token_id].topk(_CANDIDATE_COUNT).indices.tolist()
            for word_index, candidates in zip(indices, top_token_ids, strict=False):  # Truncation can drop masks.
                options = [tokenizer.decode(candidate).strip() for candidate in candidates]
                options = [word for word in options if word.isalpha() and not _PROTECTED_WORD.fullmatch(word)]
                options = [word for word in options if word.lower() != words[word_index].lower()]
                replacements[word_index] = rng.choice(options or [words[word_index]])
            results.append(_replace_words(text, replacements))
        return results

    return rewrite


def _replace_words(text: str, words: dict[int, str]) -> str:
    """Replace words by their position, leaving spaces and punctuation as they were."""
    position = iter(range(len(text)))
    return _WORD.sub(lambda match: words.get(next(position), match[0]), text)
