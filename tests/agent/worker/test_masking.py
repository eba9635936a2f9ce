from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serviced_sched.agent.worker.secrets import Masker, mask_text

PEM = b"-----BEGIN-----\r\nMIIEvQIBADAN\r\nBgkqhkiG9w0B\r\n}\r\n"


def mask_chunks(values, *chunks):
    masker = Masker(values)
    return b"".join(map(masker.feed, chunks)) + masker.end()


@pytest.mark.parametrize(
    ("values", "printed", "shown"),
    [
        ([b"hunter2\n"], b"a hunter2 b hunter2\n", b"a *** b ***\n"),
        ([b"abcdef", b"defghi"], b"<abcdefghi>", b"<***>"),
        ([PEM], b"x: MIIEvQIBADAN\nx: BgkqhkiG9w0B\nx: }\n", b"x: ***\nx: ***\nx: }\n"),
        ([PEM], b"<" + PEM, b"<***\r\n"),
        ([b"hunter2"], b"hunted hu", b"hunted hu"),
        ([b"hunter2"], b"cut at hunter", b"cut at ***"),
        ([b"a\xffb"], "<a\ufffdb>".encode(), b"<***>"),
        ([b" \n"], b"a \nb", b"a \nb"),
    ],
)
def test_values_are_hidden_wherever_the_chunks_end(values, printed, shown):
    for cut in range(len(printed) + 1):
        assert mask_chunks(values, printed[:cut], b"", printed[cut:]) == shown


def words(**size):
    return st.text("ab\n", **size).map(str.encode)


@given(st.lists(words(min_size=1, max_size=8), max_size=3), words(), st.lists(st.integers(0, 30)))
def test_chunking_changes_nothing_and_no_value_is_left(values, printed, cuts):
    shown = mask_chunks(values, *(printed[a:b] for a, b in pairwise([0, *sorted(cuts), None])))
    assert shown == mask_chunks(values, printed)
    assert not [value for value in values if value.strip() and value.strip() in shown]


def test_a_followed_log_gets_each_line_at_once():
    assert Masker([b"hunter2\n"]).feed(b"one hunter2\n") == b"one ***\n"


def test_output_that_was_cut_within_a_value_hides_the_rest_of_it():
    assert mask_text("horse-battery was refused", [b"correct-horse-battery"]) == "*** was refused"
