"""Tiny real models, built from configs with seeded random weights."""

import random
from functools import cache
from pathlib import Path

WORDS = (  # noqa: SIM905
    "the a my our new old card bank money dog cat bird train bus river city child teacher goal team market "
    "price film song rain snow runs eats sees buys loses wins plays finds quickly slowly today never red blue"
).split()
MAX_LENGTH = 48


def generate_sentences(count, seed=0, max_words=14):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, max_words))) for _ in range(count)]


def _create_tokenizer(family):
    import transformers

    if family in ("roberta", "bart", "gpt2"):
        base = transformers.GPT2Tokenizer() if family == "gpt2" else transformers.RobertaTokenizer()
        tokenizer = base.train_new_from_iterator(generate_sentences(200), 330, show_progress=False)
    else:
        special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokenizer_class = transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
        if family == "mpnet":
            special_tokens, tokenizer_class = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"], transformers.MPNetTokenizer
        letters = [*"abcdefghijklmnopqrstuvwxyz0123456789.,:"]
        tokens = dict.fromkeys([*special_tokens, *WORDS, *letters, *(f"##{letter}" for letter in letters)])
        tokenizer = tokenizer_class(vocab={token: index for index, token in enumerate(tokens)})
    tokenizer.model_max_length = MAX_LENGTH
    return tokenizer


def save_transformer(directory, family="bert", labels=None, **options):
    """Save an encoder without a head, or a sequence classifier if `labels` is given."""
    import torch
    import transformers

    tokenizer = _create_tokenizer(family)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    if family == "distilbert":
        sizes["hidden_dim"] = 64
    elif family != "gpt2":
        sizes["intermediate_size"] = 64
    if labels:
        options |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    # Wide initial weights, so that different texts get clearly different scores.
    options = sizes | {"initializer_range": 0.2, "pad_token_id": tokenizer.pad_token_id} | options
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **options)
    torch.manual_seed(0)
    model_class = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = model_class.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:  # Biases start at 0 and scales at 1, which would hide swapped parameters.
                parameter += 0.1 * torch.randn_like(parameter) * ("classifier" not in name)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return Path(directory)


def save_encoder(directory, family="bert", pooling="mean", include_prompt=True, after=lambda modules: [], **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = save_transformer(Path(f"{directory}-base"), family)
    model_modules = [modules.Transformer(str(base)), modules.Pooling(32, pooling, include_prompt), *after(modules)]
    SentenceTransformer(modules=model_modules, **options).save(str(directory), create_model_card=False)
    return Path(directory)


class TinyModels:
    """The models that many tests share."""

    def __init__(self, directory):
        self.encoder = cache(lambda: save_encoder(directory / "encoder", after=lambda modules: [modules.Normalize()]))
        self.cross_encoder = cache(lambda: save_transformer(directory / "cross", labels=["LABEL_0"]))
        self.classifier = cache(
            lambda: save_transformer(directory / "topics", "distilbert", ["sport", "money", "nature"])
        )
        no_dropout = {"dropout": 0, "attention_dropout": 0}
        self.base = cache(lambda: save_transformer(directory / "base", "distilbert", initializer_range=0.05))
        self.base_without_dropout = cache(
            lambda: save_transformer(directory / "no-dropout", "distilbert", **no_dropout)
        )
        self.tagger = cache(
            lambda: save_transformer(directory / "tags", labels=[*"wxyz"], problem_type="multi_label_classification")
        )
