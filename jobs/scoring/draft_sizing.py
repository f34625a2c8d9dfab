"""How many of a job's rows its draft is fitted on."""

# Below this, a draft decides too few rows to repay the time to fit it.
MIN_JOB_ROWS = 10_000
MIN_TRAINING_ROWS = 2000
# One worker scores and fits these rows before any shard starts.
MAX_TRAINING_ROWS = 32_000
MAX_TRAINING_BYTES = 8 << 20
_SAMPLE_SIZE_FACTOR = 40


def count_training_rows(row_count: int) -> int:
    """Return the sample size for a job of `row_count` rows. Each further row improves a draft less."""
    if row_count < MIN_JOB_ROWS:
        return 0
    return min(round(_SAMPLE_SIZE_FACTOR * row_count**0.5), MAX_TRAINING_ROWS)
