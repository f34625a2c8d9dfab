import msgspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sentmill.storage.tables.cells import convert_to_json


@pytest.mark.parametrize(
    ("arrow_type", "strategy"),
    [
        (pa.string(), st.text(st.sampled_from('a,"\\/\n\x00\x1f\x7fé\u2028😀'), max_size=4)),
        (pa.float64(), st.floats()),
        (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
        (pa.bool_(), st.booleans()),
        (pa.null(), st.none()),
    ],
)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(data=st.data())
def test_vectorized_json_equals_encoding_each_value(arrow_type, strategy, data):
    values = data.draw(st.lists(st.none() | strategy, max_size=8))
    column = pa.chunked_array([pa.array(values, arrow_type)]).slice(1)
    assert convert_to_json(column).to_pylist() == [msgspec.json.encode(value).decode() for value in values[1:]]
