"""The prompts that an asymmetric encoder expects in front of queries and documents."""

from sentmill.jobs.models.config import ModelConfig

# The names that sentence-transformers' `encode_query` and `encode_document` look for, in order.
_QUERY_PROMPTS, _DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")


def get_retrieval_prompts(model_config: ModelConfig) -> tuple[str | None, str | None]:
    """Return the names of the query prompt and the document prompt. None selects the model's default."""
    prompts = model_config.settings.get("prompts") or {}
    query_name, document_name = (
        next((name for name in names if name in prompts), None) for names in (_QUERY_PROMPTS, _DOCUMENT_PROMPTS)
    )
    return query_name, document_name
