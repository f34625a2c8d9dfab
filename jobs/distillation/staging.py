"""Split unlabeled rows into training and validation rows."""

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import split_examples
from sentmill.jobs.inference.tokenization.texts import Input

_MAX_VALIDATION_ROWS = 2000


def split_validation_rows(inputs: list[Input], fraction: float, seed: int) -> tuple[Examples, Examples]:
    """Split by first text, or by row if the groups are too large, as when all pairs have one query."""
    fraction = min(fraction, _MAX_VALIDATION_ROWS / len(inputs))
    train, valid = split_examples(Examples.from_inputs(inputs), fraction, seed)
    if not 0.5 <= len(valid) / (fraction * len(inputs)) <= 1.5:
        valid_count = max(1, round(fraction * len(inputs)))
        return Examples.from_inputs(inputs[valid_count:]), Examples.from_inputs(inputs[:valid_count])
    return train, valid
