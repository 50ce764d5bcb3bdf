import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmstate.runtime.detokenizer import Detokenizer
from warmstate.runtime.errors import RequestError
from warmstate.runtime.request import Output, Request, SamplingParams
from warmstate.runtime.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(model())


@given(text=st.text("ab é日🙂\n", min_size=1), stops=st.lists(st.text("ab 日", min_size=1, max_size=3), max_size=1))
def test_a_stream_splits_no_character_and_shows_nothing_of_a_stop_string(tokenizer, text, stops):
    detokenizer = Detokenizer(tokenizer, Request("", None, SamplingParams(stop=stops), 99))
    ids, streamed = tokenizer.encode(text, 999).ids, ""
    for i, token in enumerate(ids):
        output = Output("", [token], 0, finish_reason="length" if i == len(ids) - 1 else None)
        streamed += detokenizer.feed(output)
        if output.finish_reason:
            break
    stopped = bool(stops) and stops[0] in text
    assert (streamed, output.finish_reason) == ((text.partition(stops[0])[0], "stop") if stopped else (text, "length"))


def test_a_huge_text_is_refused_before_all_of_it_is_tokenised(tokenizer):
    with pytest.raises(RequestError, match="4096 tokens"):
        tokenizer.encode("x " * 8_000_000, 4096)
