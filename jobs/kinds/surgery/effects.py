"""Describe each edit's effect: the word's nearest neighbors before and after, and the other words affected."""

from collections.abc import Callable, Mapping
from typing import Any

from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.surgery.edit_plan import Change, EditPlan
from sentmill.jobs.kinds.surgery.neighbors import find_nearest_tokens

_NEIGHBOR_COUNT = 5
# Templates for derived words that may contain the edited token. Not every result is a real word.
_DERIVED_FORMS = ("{}s", "re{}", "mis{}", "{}ed", "{}ing", "un{}", "{}er", "{}able", "{}less")


def describe_changes(
    edit_plan: EditPlan,
    source_matrix: Floats,
    matrix: Floats,
    fit_metrics: Mapping[int, dict[str, float]],
    send_heartbeat: Callable[[], None],
) -> list[dict[str, Any]]:
    words = [change.edit.word for change in edit_plan.changes]
    all_old_neighbors = find_nearest_tokens(edit_plan.before, source_matrix, words, _NEIGHBOR_COUNT, send_heartbeat)
    all_new_neighbors = find_nearest_tokens(edit_plan.after, matrix, words, _NEIGHBOR_COUNT, send_heartbeat)
    last_change_by_row = {change.rows[0]: change for change in edit_plan.changes}
    descriptions = []
    for change, old_neighbors, new_neighbors in zip(
        edit_plan.changes, all_old_neighbors, all_new_neighbors, strict=True
    ):
        edit, row = change.edit, change.rows[0]
        side_effects = _list_affected_words(edit_plan, change)
        if last_change_by_row[row] is not change:
            side_effects.append(
                f"It is edited again in {last_change_by_row[row].edit.position}; these are its final neighbors."
            )
        descriptions.append(
            {
                "position": edit.position,
                "word": edit.word,
                "action": "added" if change.is_new else "replaced",
                "sources": {word: round(weight, 4) for word, weight in edit.blend.items()},
                "pieces": edit_plan.before.format_tokens(edit_plan.before.get_pieces(edit.word)),
                "before": old_neighbors,
                "after": new_neighbors,
                "touches": side_effects,
            }
            | ({"fit": fit_metrics[row]} if row in fit_metrics and last_change_by_row[row] is change else {})
        )
    return descriptions


def _list_affected_words(edit_plan: EditPlan, change: Change) -> list[str]:
    word, vocabulary = change.edit.word, edit_plan.after
    side_effects = []
    if not change.is_new and (token := vocabulary.format_token(change.rows[0])) != word:
        side_effects.append(f"The model reads it as {token!r}, so that word changes too.")
    if vocabulary.is_whole_word(change.rows[0]):
        return side_effects
    forms = [form.format(word) for form in _DERIVED_FORMS]
    if affected_forms := [form for form in forms if not {*change.rows}.isdisjoint(vocabulary.get_pieces(form))]:
        effect = "Longer words are now split around it" if change.is_new else "It is also a piece of longer words"
        side_effects.append(f"{effect}, and they change with it: forms such as {', '.join(affected_forms[:3])}.")
    return side_effects
