"""Corpus word counts, and an edits template for the frequent words that a model splits into subwords."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sentmill.jobs.data import shards
from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.jobs.scoring.rows import RowReader
from sentmill.storage.tables.reading import find_tables

# With inner hyphens, as in covid-19. The ends of contractions (the "t" of "can't") and what comes before are left out.
_WORD = re.compile(r"(?<![\w'’-])[^\W_]+(?:-[^\W_]+)*(?![\w-]|['’]t\b)")
_MAX_WORD_LENGTH = 40
_MAX_COUNTED_WORDS = 200_000


def count_words(corpus: Sequence[Path], options: dict[str, Any]) -> list[tuple[str, int]]:
    """Return words and counts, most frequent first. `options` are the text and read options of `embed`."""
    reader = RowReader(EmbeddingSpec.parse(options))
    counts: Counter[str] = Counter()
    for path in find_tables(corpus):
        for table in reader.read(path):
            texts = (text for (text,) in shards.get_inputs(table) if text)
            counts.update(_WORD.findall("\n".join(texts)))
            if len(counts) > 5 * _MAX_COUNTED_WORDS:  # Ids and typing errors would fill the memory.
                counts = Counter(dict(counts.most_common(_MAX_COUNTED_WORDS)))
    most_frequent = counts.most_common(_MAX_COUNTED_WORDS)
    return [
        (word, count) for word, count in most_frequent if len(word) <= _MAX_WORD_LENGTH and any(map(str.isalpha, word))
    ]


def render_edits_template(words: Sequence[dict[str, Any]], model: str) -> str:
    header = f"# Frequent words that {_quote(model)} splits into subwords.\n"
    header += "# Say what each one means in `like`, and delete those that the model knows well enough.\n"
    return header + "".join(
        f"\n# {entry['count']:,} times, read as {_quote(' '.join(entry['pieces']))}\n"
        f'[[edit]]\nword = {_quote(entry["word"])}\nlike = ""\n'
        for entry in words
    )


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
