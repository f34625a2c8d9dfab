import json
import shutil

from safetensors.numpy import load_file, save_file

from sentmill.jobs.inference.model_cache import ModelCache
from sentmill.jobs.models.config import read_model_config
from tests.support.models import save_transformer


def test_only_a_model_with_the_same_structure_shares_cached_values(tmp_path):
    save_transformer(base := tmp_path / "base")
    weights = load_file(base / "model.safetensors")

    def get_value(name):
        model_config = read_model_config(tmp_path / name, name)
        return ModelCache(tmp_path / "cache" / name).get_or_compute_by_structure("value", model_config, lambda: name)

    def copy_base(name):
        return shutil.copytree(base, tmp_path / name)

    assert get_value("base") == "base"
    save_file({name: tensor + 1 for name, tensor in weights.items()}, copy_base("retrained") / "model.safetensors")
    assert get_value("retrained") == "base"
    (copy_base("head") / "config_sentence_transformers.json").write_text("{}")
    assert get_value("head") == "base"
    (copy_base("short") / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    assert get_value("short") == "short"
    shutil.rmtree(tmp_path / "cache/base")
    assert get_value("retrained") == "base"

    save_file(dict(list(weights.items())[1:]), copy_base("pruned") / "model.safetensors")
    assert get_value("pruned") == "pruned"
    for name in ("config", "tokenizer", "tokenizer_config"):
        path = copy_base(name) / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"changed": True}))
        assert get_value(name) == name
