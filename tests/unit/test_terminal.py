from hypothesis import given, settings
from hypothesis import strategies as st

from allocscope.model.text import printable


def test_spells_out_escapes_and_keeps_letters():
    assert printable("\x1b[2J\x9b\u202eü 日本\n") == r"\x1b[2J\x9b\u202eü 日本\n"


@settings(derandomize=True, database=None)
@given(st.text(st.characters(exclude_categories=())))
def test_result_is_always_printable(text):
    assert printable(text).isprintable()
