"""Calibrate the scale for each non-Latin script, and for emoji.

A tokenizer may cover a script that its model was not trained on; a byte-level tokenizer covers them all. The model
then gives similar vectors to all texts in that script, so their similarities need a higher floor.
"""

from collections import defaultdict
from collections.abc import Mapping
from importlib import resources

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.similarity import are_scored_as_related, fit_floor, load_floor, measure_pair_similarities
from sentmill.jobs.inference.tokenization.subwords import CONTENT_CHARACTER
from sentmill.jobs.inference.weights import Floats

# The RE2 patterns of the scripts whose name is not a Unicode script name.
_PATTERNS = {"Japanese": r"[\p{Han}\p{Hiragana}\p{Katakana}]", "Emoji": r"\p{So}"}


def load_script_floors(model: Model, floor: float) -> dict[str, float]:
    """Return the floor for each script: `floor`, unless unrelated texts would then score as related."""
    floors: dict[str, float] = model.cache.get_or_compute("script-floors", lambda: _compute_floors(model, floor))
    return floors


def load_unlearned_scripts(model: Model) -> dict[str, bool]:
    """Return for each script whether the model cannot read its texts, or scores unrelated ones as related."""

    def find_unlearned() -> dict[str, bool]:
        function, floor = model.model_config.similarity, load_floor(model)
        return {
            script: not len(similarities) or are_scored_as_related(similarities, function, floor)
            for script, similarities in _measure_scripts(model).items()
        }

    unlearned: dict[str, bool] = model.cache.get_or_compute("unlearned-scripts", find_unlearned)
    return unlearned


def _compute_floors(model: Model, floor: float) -> dict[str, float]:
    function, floors = model.model_config.similarity, {}
    for script, similarities in _measure_scripts(model).items():
        needs_calibration = are_scored_as_related(similarities, function, floor)
        floors[script] = max(floor, fit_floor(similarities, function)) if needs_calibration else floor
    return floors


def _measure_scripts(model: Model) -> dict[str, Floats]:
    """Return the similarities of unrelated texts in each script."""
    texts_by_script = defaultdict(list)
    for line in resources.files(__package__).joinpath("unrelated_scripts.tsv").read_text(encoding="utf-8").splitlines():
        script, text = line.split("\t")
        texts_by_script[script].append(text)
    function = model.model_config.similarity
    return {script: measure_pair_similarities(model, texts, function) for script, texts in texts_by_script.items()}


def select_text_floors(texts: pa.Array, floor: float, script_floors: Mapping[str, float]) -> Floats:
    """Return for each text the floor of the script that has over half of its content characters, or else `floor`.

    A later script takes precedence, so a text of Han characters alone is not Japanese.
    """
    floors = np.full(len(texts), floor, np.float32)
    rows = np.flatnonzero(~pc.string_is_ascii(texts).to_numpy(zero_copy_only=False))
    if not len(rows) or all(script_floor == floor for script_floor in script_floors.values()):
        return floors
    selected = texts.take(rows)
    content_counts = pc.count_substring_regex(selected, CONTENT_CHARACTER.pattern).to_numpy()
    for script, script_floor in script_floors.items():
        counts = pc.count_substring_regex(selected, _PATTERNS.get(script, rf"\p{{{script}}}")).to_numpy()
        floors[rows[2 * counts > content_counts]] = script_floor
    return floors
