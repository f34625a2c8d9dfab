"""Escape the cells of delimited output that a spreadsheet would execute."""

import pyarrow as pa
import pyarrow.compute as pc

from sentmill.storage.tables.text_buffers import match_first_byte

_FIRST_BYTES = b"=+-@ \t\n\f\r\0"
_BLANKS = r"[\s\x00]*"
_NAME = r"\pL[\pL\pN_.]*\x00*"
# With blanks before the parenthesis, prose such as "@maria (sales)" matches only if a string or a reference follows.
_FUNCTION_CALL = rf"""{_NAME}(\(|{_BLANKS}\({_BLANKS}("|\$?[A-Za-z]{{1,3}}\$?\d))"""
# application|topic!item
_DDE_LINK = rf"""\|{_BLANKS}('.*'|".*"|[^\s!]*){_BLANKS}!{_BLANKS}['"$_\pL\pN]"""
_FORMULA = rf"(?s)^{_BLANKS}([=+\-@].*({_FUNCTION_CALL}|{_DDE_LINK})|=.*{_NAME}{_BLANKS}\()"


def escape_formulas(texts: pa.Array) -> tuple[pa.Array, int]:
    """Return `texts` with an apostrophe before each formula that holds a function call or DDE link, and their count."""
    is_candidate = match_first_byte(texts, _FIRST_BYTES)
    if not is_candidate.true_count:
        return texts, 0
    candidates = texts.filter(is_candidate)
    is_formula = pc.match_substring_regex(candidates, _FORMULA)
    if not is_formula.true_count:
        return texts, 0
    escaped = pc.if_else(is_formula, pc.binary_join_element_wise("'", candidates, ""), candidates)
    return pc.replace_with_mask(texts, is_candidate, escaped), is_formula.true_count
