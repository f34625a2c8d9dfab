"""The format of an explanation column. Specs import it without the model code."""

import pyarrow as pa

TOP_WORD_COUNT = 5
WEIGHTED_WORDS = pa.list_(pa.struct({"word": pa.string(), "weight": pa.float64()}))
# The characters of such a cell as JSON, besides those of its words.
EXPLANATION_OVERHEAD = 40 * TOP_WORD_COUNT
