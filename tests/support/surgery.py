"""Tiny models of each tokenizer family, and surgery on them without the command line."""

import json
from pathlib import Path
from tempfile import mkdtemp

from tokenizers import SentencePieceBPETokenizer

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.surgery import entrypoints
from sentmill.jobs.kinds.surgery.spec import SurgerySpec
from sentmill.jobs.kinds.surgery.workflow import read_edits
from tests.support.models import WORDS, save_transformer
from tests.support.requests import build_local_model, build_step_request

CPU = Device("cpu", 1)
SILENT = ProgressReporter(lambda _: None)
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789.,-"
# A subword token of the BPE and SentencePiece models that is not a whole word.
PIECE = "zq"


def _create_tokenizer(family):
    import transformers

    if family == "bert":
        special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"[unused{number}]" for number in range(4))]
        tokens = dict.fromkeys([*special_tokens, *WORDS, "it", *LETTERS, *(f"##{letter}" for letter in LETTERS)])
        return transformers.BertTokenizer(vocab={token: row for row, token in enumerate(tokens)})
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "xlm-roberta":
        tokens = [*(f"▁{word}" for word in WORDS), "▁", PIECE, *LETTERS, *LETTERS.upper()[:26]]
        return transformers.XLMRobertaTokenizer(vocab=[(token, -1.0) for token in [*special_tokens, *tokens]])
    # Each word has a token for after a space and one for the start of a text, as common words do in RoBERTa.
    corpus = [*WORDS, *(f" {word}" for word in WORDS), PIECE]
    if family == "gemma":
        trained = SentencePieceBPETokenizer(add_prefix_space=False)
        trained.train_from_iterator(
            corpus,
            min_frequency=1,
            special_tokens=["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"],
            initial_alphabet=[*LETTERS],
            show_progress=False,
        )
        model = json.loads(trained.to_str())["model"]
        return transformers.GemmaTokenizer(vocab=model["vocab"], merges=[*map(tuple, model["merges"])])
    return transformers.RobertaTokenizer().train_new_from_iterator(corpus, 2000, show_progress=False)


def save_base_model(directory, family, labels=None):
    import transformers

    save_transformer(
        directory, family, labels, **({"num_key_value_heads": 1, "head_dim": 8} if family == "gemma" else {})
    )
    tokenizer = _create_tokenizer(family)
    tokenizer.model_max_length = 60
    tokenizer.save_pretrained(directory)
    loader = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    config = transformers.AutoConfig.from_pretrained(
        directory, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id
    )
    transformers.set_seed(0)
    loader.from_config(config).save_pretrained(directory)
    return directory


def load_model(directory):
    return Model(directory, build_local_model(directory).cache_directory, CPU)


def run_surgery(source, edits, suffix=".toml", **options):
    """Return the edited model's directory and the step's result."""
    scratch = Path(mkdtemp(dir=source.parent))
    (scratch / f"edits{suffix}").write_text(edits)
    spec = SurgerySpec(model=source.name, name="edited", edits=scratch / f"edits{suffix}", **options)
    (scratch / "staged.json").write_text(json.dumps([vars(edit) for edit in read_edits(spec)]))
    request = build_step_request(scratch, spec, models={"model": source}, files={"edits": scratch / "staged.json"})
    return request.output_path, entrypoints.apply_edits(request, CPU, SILENT)


def format_edit(word, norm=None, **blend):
    """Return an edit as TOML. `like` is a phrase; any other keyword is a word with its weight."""
    lines = ["[[edit]]", f"word = {json.dumps(word)}", *([f'norm = "{norm}"'] if norm else [])]
    if "like" in blend:
        return "\n".join([*lines, f"like = {json.dumps(blend['like'])}\n"])
    return "\n".join([*lines, f"blend = {{ {', '.join(f'{name} = {weight}' for name, weight in blend.items())} }}\n"])
