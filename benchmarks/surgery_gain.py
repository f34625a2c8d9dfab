"""Measure the Banking77 accuracy that a glossary recovers after 50 frequent words or phrases are abbreviated."""

import csv
import random
import re
from collections import Counter
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_columns, run_timed
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

TERM_COUNT = 50
# "top up" and "money back" are the data's own jargon.
FUNCTION_WORDS = ENGLISH_STOP_WORDS - {"top", "up", "back"}


def find_frequent_phrases(texts: list[str], length: int) -> list[str]:
    """Return the `TERM_COUNT` most frequent n-grams of `length` content words."""
    counts: Counter[str] = Counter()
    for text in texts:
        words = re.findall(r"[a-z']+|[^a-z\s]", text.lower())
        ngrams = zip(*(words[start:] for start in range(length)), strict=False)
        counts.update(" ".join(ngram) for ngram in ngrams if all(map(_is_content, ngram)))
    return [phrase for phrase, _ in counts.most_common(TERM_COUNT)]


def abbreviate_terms(texts: list[str], terms: dict[str, str]) -> list[str]:
    pattern = re.compile(rf"\b({'|'.join(terms)})\b", re.IGNORECASE)
    return [pattern.sub(lambda match: terms[match[0].lower()], text) for text in texts]


def _is_content(word: str) -> bool:
    return word.isalpha() and len(word) > 1 and word not in FUNCTION_WORDS


def _write_csv(path: Path, *rows: tuple[str, str]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", help="a Banking77 topic model's directory. Default: train one")
    parser.add_argument("--split", choices=["test", "train"], default="test", help="tune on train only")
    options = parser.parse_args()
    train = options.data / "banking77/train.csv"
    texts, labels = read_columns(options.data / f"banking77/{options.split}.csv")
    abbreviations = random.Random(0).sample(
        ["".join(letters) for letters in permutations("bcdfgjkqvxz", 4)], TERM_COUNT
    )
    with TemporaryDirectory() as scratch:
        directory, model = Path(scratch), options.model or "bank"

        def run_sentmill(*command: object) -> dict:
            return run_timed(*SENTMILL, *command, "--json", home=directory / "home").json_output["metrics"]

        def measure_accuracy(model: str, texts: list[str]) -> float:
            rows = _write_csv(directory / "rows.csv", ("text", "category"), *zip(texts, labels, strict=True))
            return run_sentmill("evaluate", model, rows, "--precision", "fp32")["accuracy"]

        if not options.model:
            run_sentmill("train", "topics", train, "--name", model)
        clean_accuracy = measure_accuracy(model, texts)
        print("| Abbreviated | Edits | Clean | Abbreviated | After surgery | Recovered |")
        print("| --- | --- | ---: | ---: | ---: | ---: |")
        for case, length in (("two-word phrases", 2), ("words", 1)):
            meanings = find_frequent_phrases(read_columns(train)[0], length)
            terms = dict(zip(meanings, abbreviations, strict=True))
            glossary = _write_csv(
                directory / "glossary.csv", ("term", "meaning"), *zip(terms.values(), terms, strict=True)
            )
            abbreviated_texts = abbreviate_terms(texts, terms)
            abbreviated_accuracy = measure_accuracy(model, abbreviated_texts)
            for flags in ([], ["--no-fit"]):
                run_sentmill("surgery", model, "--edits", glossary, "--name", "edited", *flags)
                edited_accuracy = measure_accuracy("edited", abbreviated_texts)
                print(
                    f"| {TERM_COUNT} {case} | {flags[0] if flags else 'default'} "
                    f"| {clean_accuracy:.4f} | {abbreviated_accuracy:.4f} | {edited_accuracy:.4f} "
                    f"| {(edited_accuracy - abbreviated_accuracy) / (clean_accuracy - abbreviated_accuracy):.1%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
