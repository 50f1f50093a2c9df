"""Text from a file is shown without its control characters, and short."""

import json
import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from megafp8.errors import RunFailed, UserError
from megafp8.printable import MAX_MESSAGE_CHARS, MAX_MESSAGE_LINES, escaped, short_field, short_message

ANY_TEXT = st.text(st.characters(max_codepoint=0x2100))


@given(ANY_TEXT)
@settings(derandomize=True)
def test_escaping_leaves_no_control_character_and_keeps_jsons_meaning(text):
    assert {each for each in escaped(text) if unicodedata.category(each) == "Cc"} <= {"\n", "\t"}
    assert json.loads(escaped(json.dumps(text, ensure_ascii=False))) == text


def test_writing_of_any_language_stays_as_it_is():
    text = "naïve\t日本語 עברית می\u200cشود 👩\u200d🔬\nC:\\data"
    assert short_message(text) == text
    assert escaped("\x1b[2J\x9b\r\u202e\ud800") == r"\u001b[2J\u009b\u000d\u202e\ud800"
    assert short_field("a\nb") == r"a\nb"


def test_a_long_message_keeps_its_cause_and_its_fix():
    for quoted in "\x1b" * 10**5, "key\n" * 10**5, ("k" * 900 + "\n") * 30:
        for kind in UserError, RunFailed:
            message = str(kind(f"The cause: {quoted}. The fix."))
            assert message.startswith("The cause: ") and message.endswith("The fix.") and "left out]" in message
            assert len(message) <= MAX_MESSAGE_CHARS and message.count("\n") < MAX_MESSAGE_LINES
            assert "\x1b" not in message and short_message(message) == message
