"""The word lists that the comparison of two texts uses."""

from collections import defaultdict
from functools import cache
from importlib import resources

from sentmill.jobs.corpus.words import stem_word


def _split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


NEGATIONS = _split_words(
    "not no never without nor neither none nobody nothing nowhere unable non hardly barely scarcely "
    "nicht kein keine keinen keinem keiner nie niemals ohne pas jamais sans aucun aucune nunca não nem senza niet geen "
    "inte ikke не нет ни без 不 没 沒 未 無 无 非 안 못 لا ليس لم لن नहीं"
)
NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "dis", "de", "mis", "anti", "ab", "a")
# Two words that differ only in the prefixes of one of these pairs are opposites.
OPPOSITE_PREFIXES = (
    ("hyper", "hypo"), ("over", "under"), ("up", "down"), ("in", "ex"), ("im", "ex"), ("in", "out"), ("in", "de"),
    ("en", "de"), ("en", "dis"), ("pre", "post"), ("inter", "intra"), ("micro", "macro"), ("max", "min"),
)  # fmt: skip
# Without the object forms, which `ALIASES` replaces.
PRONOUNS = _split_words("i you he she we they")
AUXILIARIES = _split_words("is are was were has have had will")
CONJUNCTIONS = _split_words("and or vs versus")
STOP_WORDS = (
    PRONOUNS
    | CONJUNCTIONS
    | _split_words(
        "a an the this that these those there here it its my your his our their is are was were be been being am do "
        "does did has have had will would shall should can could of in on at to for from by with as into about but "
        "so if than then which what how who whom also just very really please hi hello hey thanks thank some any "
        "want need get got still yet re fw fwd"
    )
)
VARIANT_SUFFIXES = _split_words("pro plus + max mini ultra lite super air slim ti xt xl se fe")
ALIASES = {
    "me": "i", "him": "he", "them": "they", "pls": "please", "plz": "please", "&": "and",
    "st": "street", "rd": "road", "ave": "avenue", "ltd": "limited", "corp": "corporation", "inc": "incorporated",
}  # fmt: skip
NUMBER_WORDS = {
    word: value
    for words, values in (
        ("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen", range(16)),
        ("sixteen seventeen eighteen nineteen", range(16, 20)),
        ("twenty thirty forty fifty sixty seventy eighty ninety", range(20, 100, 10)),
        ("first second third fourth fifth sixth seventh eighth ninth tenth", range(1, 11)),
        ("ii iii iv", range(2, 5)),
        ("vi vii viii ix", range(6, 10)),
        ("once twice", (1, 2)),
        ("hundred thousand million billion trillion", (100, 10**3, 10**6, 10**9, 10**12)),
    )
    for word, value in zip(words.split(), values, strict=True)
}


@cache
def load_contrasts() -> dict[str, dict[int, int]]:
    """Return for each stem in contrasts.txt the index of its value, by the index of each set that has it."""
    contrasts: dict[str, dict[int, int]] = defaultdict(dict)
    lines = resources.files(__package__).joinpath("contrasts.txt").read_text(encoding="utf-8").splitlines()
    for set_index, line in enumerate(line for line in lines if not line.startswith("#")):
        for value_index, synonyms in enumerate(line.split()):
            for word in synonyms.split("/"):
                contrasts[stem_word(word)][set_index] = value_index
    return dict(contrasts)
