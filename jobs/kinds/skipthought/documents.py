"""Extract sentences from running text: unwrap lines, and strip Project Gutenberg's license and credits."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, pairwise, takewhile
from pathlib import Path

import sentencex

from sentmill.jobs.kinds.skipthought.spec import Lines
from sentmill.storage.errors import InputError
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile

_START_MARKER = re.compile(r"\s*\*+ ?(START OF (THE|THIS) PROJECT GUTENBERG|END\*? ?THE SMALL PRINT)", re.IGNORECASE)
_END_MARKER = re.compile(r"[\s*]*END OF (THE |THIS )?PROJECT GUTENBERG", re.IGNORECASE)
_CREDITS = re.compile(r"(This )?(e-?text |e-?book )?(was )?(produced|prepared|transcribed) by", re.IGNORECASE)
_HEADER_LINES = 600
# Quote marks are removed because sentencex never splits inside a quotation. Underscores mark italics.
_IGNORED_CHARACTERS = re.compile(rf'["“”„«»\x00-\x1f{UNDECODABLE}]|\b_+|_+\b')
_SAMPLE_LINES = 3000
# Text without blank lines is segmented in chunks of about this size, to bound memory use.
_PARAGRAPH_CHARACTERS = 100_000


def find_documents(inputs: Sequence[Path]) -> list[Path]:
    """Return the files in `inputs`, and the .txt and .txt.gz files under its directories, without duplicates."""
    documents: list[Path] = []
    for path in inputs:
        if path.is_dir():
            matches = [document for document in sorted(path.rglob("*")) if _is_document(document, path)]
            if not matches:
                raise InputError(f"{path} holds no .txt or .txt.gz file. Name the files themselves, or rename them.")
            documents += matches
        elif path.is_file():
            documents.append(path)
        else:
            raise InputError(f"There is no file or directory {path}. Check the path.")
    return list({document.resolve(): document for document in documents}.values())


def read_sentences(path: Path, lines: Lines, encoding: str | None, language: str) -> Iterator[str | None]:
    """Yield the sentences of `path`, and None at each document boundary.

    A boundary is the end of one of several concatenated books, or a blank line in a file with one sentence per line.
    """
    for index, body in enumerate(_split_documents(TextFile(path, encoding, 0))):
        if index:
            yield None
        yield from _split_sentences((_IGNORED_CHARACTERS.sub(" ", line).strip() for line in body), lines, language)


def _split_sentences(body: Iterator[str], lines: Lines, language: str) -> Iterator[str | None]:
    sample = list(islice(body, _SAMPLE_LINES))
    body = chain(sample, body)
    if lines == "sentences" or (lines == "auto" and _has_sentence_lines(sample, language)):
        yield from (line or None for line in body)
        return
    remainder = ""
    for paragraph, is_complete in _split_paragraphs(body):
        sentences = sentencex.segment(language, f"{remainder} {paragraph}")
        remainder = sentences.pop() if len(sentences) > 1 and not is_complete else ""
        yield from filter(None, map(str.strip, sentences))


def _is_document(path: Path, directory: Path) -> bool:
    is_hidden = any(component.startswith((".", "__MACOSX")) for component in path.relative_to(directory).parts)
    return path.name.lower().endswith((".txt", ".txt.gz")) and path.is_file() and not is_hidden


def _split_documents(file: TextFile) -> Iterator[Iterator[str]]:
    """Yield the lines of each book in `file`, without Project Gutenberg's header, credits and license.

    The iterators share one file handle, so exhaust each before requesting the next.
    """
    first_lines = _read_until_end_marker(islice(file, _HEADER_LINES))
    header_length = max((index for index, line in enumerate(first_lines, 1) if _START_MARKER.match(line)), default=0)
    lines = islice(file, header_length, None)
    yield _skip_credits(_read_until_end_marker(lines)) if header_length else _read_until_end_marker(lines)
    while any(map(_START_MARKER.match, lines)):
        yield _skip_credits(_read_until_end_marker(lines))


def _read_until_end_marker(lines: Iterator[str]) -> Iterator[str]:
    return takewhile(lambda line: not _END_MARKER.match(line), lines)


def _skip_credits(lines: Iterator[str]) -> Iterator[str]:
    first_line = next(dropwhile(str.isspace, lines), "")
    return (
        dropwhile(lambda line: not line.isspace(), lines) if _CREDITS.match(first_line) else chain([first_line], lines)
    )


def _has_sentence_lines(lines: list[str], language: str) -> bool:
    """Return whether `lines` has one sentence per line.

    Wrapped lines end mid-sentence near a common margin. Paragraph lines have several sentences, or are separated by
    blank lines.
    """
    non_empty_lines = [line for line in lines if line]
    if 3 * len(non_empty_lines) <= 2 * len(lines):
        return False
    margin = sorted(map(len, non_empty_lines))[len(non_empty_lines) * 9 // 10]
    continued_lines = [line for line, next_line in pairwise(lines) if line and next_line]
    mid_sentence_count = sum(len(line) > 0.7 * margin and line[-1] not in ".?!" for line in continued_lines)
    is_wrapped = 2 * mid_sentence_count > len(continued_lines) and any(". " in line for line in non_empty_lines)
    return not is_wrapped and sum(len(sentencex.segment(language, line)) == 1 for line in non_empty_lines) > 0.8 * len(
        non_empty_lines
    )


def _split_paragraphs(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield each unwrapped paragraph, or a chunk of a long one, and whether the paragraph ends there."""
    buffer: list[str] = []
    character_count = 0
    for line in lines:
        buffer.append(line)
        character_count += len(line)
        if not buffer[-1] or character_count > _PARAGRAPH_CHARACTERS:
            yield " ".join(buffer), not buffer[-1]
            buffer, character_count = [], 0
    yield " ".join(buffer), True
