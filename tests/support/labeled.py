"""Labeled rows that a tiny model learns in seconds: a keyword decides each label."""

import random

from tests.support.models import WORDS

KEYWORDS = {"animals": ["dog", "cat", "bird"], "travel": ["train", "bus"], "weather": ["rain", "snow"]}
_FILLER = [word for word in WORDS if not any(word in keywords for keywords in KEYWORDS.values())]


def _generate_text(rng, topics):
    words = [*rng.choices(_FILLER, k=rng.randint(3, 7)), *(rng.choice(KEYWORDS[topic]) for topic in topics)]
    return " ".join(rng.sample(words, len(words)))


def generate_topic_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        ("text", "label"),
        *((_generate_text(rng, [topic]), topic) for topic in rng.choices(list(KEYWORDS), k=count)),
    ]


def generate_tag_rows(count, seed=0):
    """Return rows without a header. Labels are comma-separated indices into KEYWORDS."""
    rng = random.Random(seed)
    numbers = [sorted(rng.sample(range(3), rng.choice([1, 1, 2]))) for _ in range(count)]
    return [
        (_generate_text(rng, [list(KEYWORDS)[number] for number in row_numbers]), ",".join(map(str, row_numbers)))
        for row_numbers in numbers
    ]


def generate_pair_rows(count, seed=0):
    """Return four passages per query. Passages about animals are relevant."""
    rng = random.Random(seed)
    queries = [_generate_text(rng, []) for _ in range(count // 4)]
    topics = rng.choices(list(KEYWORDS), [1, 2, 2], k=count)
    rows = [
        (queries[row // 4], _generate_text(rng, [topic]), "Match" if topic == "animals" else "other")
        for row, topic in enumerate(topics)
    ]
    return [("query", "passage", "verdict"), *rows]
