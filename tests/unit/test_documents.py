import gzip
import textwrap

import pytest

from sentmill.jobs.inference.tokenization.lexicon import join_terms, split_words
from sentmill.jobs.kinds.skipthought.corpus import CORPUS_FILES, Corpus, build_corpus
from sentmill.jobs.kinds.skipthought.documents import find_documents, read_sentences
from sentmill.storage.errors import InputError

SENTENCES = [
    "Mr. Grey walked down to the little café by the harbour, as he did on every morning of the year.",
    "It was shut.",
    "He knocked twice on the green door, and then he went round to the yard at the back of the house.",
    "Nobody came, though a naïve young dog watched him from the window above the kitchen.",
    "Why had they gone without a word to their oldest and most faithful customer?",
    "He never found out.",
]
WRAPPED = "\n\n".join(textwrap.fill(" ".join(paragraph), 60) for paragraph in (SENTENCES[:4], SENTENCES[4:])) + "\n"
BOOK = f"""The Project Gutenberg EBook of Harbour. This eBook is for the use of anyone.

*** START OF THIS PROJECT GUTENBERG EBOOK HARBOUR ***


Produced by Some Volunteers. See the
website for more.

{WRAPPED}
End of Project Gutenberg's Harbour

*** END OF THIS PROJECT GUTENBERG EBOOK HARBOUR ***
Updated editions will replace the previous one.
"""


def read_normalized_sentences(path, lines="auto"):
    return [sentence and " ".join(sentence.split()) for sentence in read_sentences(path, lines, None, "en")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_book_gives_its_sentences_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "book.txt").write_bytes(BOOK.replace("\n", line_end).encode(encoding))
    assert read_normalized_sentences(tmp_path / "book.txt") == SENTENCES


@pytest.mark.parametrize(
    "text",
    [
        WRAPPED,
        WRAPPED.replace("\n\n", "\n"),
        "\n".join(SENTENCES),
        "\n\n".join(SENTENCES),
        f"{' '.join(SENTENCES[:3])}\n{' '.join(SENTENCES[3:])}",
        f'"{" ".join(SENTENCES[:3])}" _{" ".join(SENTENCES[3:])}_',
    ],
)
def test_every_layout_of_lines_gives_the_same_sentences(tmp_path, text):
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress(text.encode()))
    assert read_normalized_sentences(tmp_path / "book.txt.gz") == SENTENCES


def test_books_joined_in_one_file_are_all_read_and_kept_apart(tmp_path):
    (tmp_path / "books.txt").write_text(BOOK * 3, encoding="utf-8")
    assert read_normalized_sentences(tmp_path / "books.txt") == [*SENTENCES, None, *SENTENCES, None, *SENTENCES]


@pytest.mark.parametrize("encoding", [None, "utf-8"])
@pytest.mark.parametrize("data", [gzip.compress(BOOK.encode())[:-20], BOOK.encode()], ids=["cut", "not gzip"])
def test_a_damaged_book_is_named(tmp_path, data, encoding):
    (tmp_path / "book.txt.gz").write_bytes(data)
    with pytest.raises(InputError, match=r"Cannot read .*book\.txt\.gz"):
        list(read_sentences(tmp_path / "book.txt.gz", "auto", encoding, "en"))


def test_lines_without_punctuation_are_sentences_and_blank_lines_separate_documents(tmp_path):
    lines = ["he left the room", "she came in again", "it rained all day", "", "the market fell", "prices rose again"]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    assert read_normalized_sentences(tmp_path / "lines.txt") == [line or None for line in lines]


def test_a_very_long_paragraph_is_split_without_breaking_a_sentence(tmp_path):
    (tmp_path / "book.txt").write_text(textwrap.fill(" ".join(SENTENCES * 600), 70))
    assert read_normalized_sentences(tmp_path / "book.txt") == SENTENCES * 600


def test_a_directory_gives_its_text_files_once_each(tmp_path):
    for name in ("b.TXT", "more/a.txt.gz", "cover.jpg", "._b.txt", ".git/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_documents([tmp_path, tmp_path / "b.TXT"]) == [tmp_path / "b.TXT", tmp_path / "more/a.txt.gz"]
    with pytest.raises(InputError, match="no file or directory"):
        find_documents([tmp_path / "gone"])


def test_words_are_split_alike_whatever_the_apostrophe():
    expected = ["She", "is", "n't", "Tom", "'s", "café", ",", "covid", "-", "19", "!"]
    assert (
        split_words("She isn’t Tom’s cafe\u0301, covid-19!")
        == split_words("She isn't Tom's café, covid-19!")
        == expected
    )
    assert join_terms(expected[6:], {"covid - 19", "covid -"}, 3) == [",", "covid - 19", "!"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("Go.\nSit.\nEat\n", "lower --min-count"), ("a a\n* * *\na a\n", "three sentences with words")],
)
def test_a_corpus_too_small_to_train_on_is_explained(tmp_path, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(InputError, match=message):
        build_corpus(tmp_path / "text", tmp_path, 100, 3, lambda: None)


def test_no_triple_crosses_documents_or_shares_a_sentence_with_validation(tmp_path, monkeypatch):
    monkeypatch.setattr("sentmill.jobs.kinds.skipthought.corpus._FLUSH_TOKENS", 100)
    documents = [[f"Doc{document} line{line}" for line in range(size)] for document, size in enumerate((1500, 2, 700))]
    (tmp_path / "text").write_text("\n\n".join("\n".join(["* * *", *lines]) for lines in documents))
    sizes = build_corpus(tmp_path / "text", tmp_path, 10_000, 1, lambda: None)
    corpus = Corpus({name: tmp_path / name for name in CORPUS_FILES})

    def get_triples(centers):
        sentences = [corpus.get_sentences(centers + offset, 9)[0].reshape(-1, 2) for offset in (-1, 0, 1)]
        return [
            [(corpus.words[doc], int(corpus.words[line][4:])) for doc, line in triple]
            for triple in zip(*sentences, strict=True)
        ]

    train, valid = get_triples(corpus.train), get_triples(corpus.valid)
    assert (sizes["sentences"], len(train), len(valid)) == (2202, 1498 + 698 - 2 * 52, 2 * 48)
    assert all(triple == [(triple[1][0], triple[1][1] + step) for step in (-1, 0, 1)] for triple in train + valid)
    assert not {sentence for triple in train for sentence in triple} & {
        sentence for triple in valid for sentence in triple
    }
