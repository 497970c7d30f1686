from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from control_plane.engine.llm.detokenizer import Detokenizer


def stream_of(token_bytes, stop=()):
    """Each token is the bytes at its index."""
    stream = Detokenizer(lambda ids: b"".join(token_bytes[i] for i in ids).decode(errors="replace"), [], stop)
    pieces = []
    for token in range(len(token_bytes)):
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.finish()]


@given(
    st.text("ab é語🚌", max_size=30),
    st.lists(st.text("ab語", min_size=1, max_size=3), max_size=2),
    st.randoms(),
)
def test_any_split_of_the_bytes_gives_whole_characters_up_to_a_stop(text, stop, dice):
    raw, tokens = text.encode(), []
    while raw:
        size = dice.randint(1, 4)
        tokens.append(raw[:size])
        raw = raw[size:]
    sent = "".join(stream_of(tokens, stop))
    assert text.startswith(sent) and not any(string in sent for string in stop)
    if any(string in text for string in stop):
        assert text[len(sent) :].startswith(tuple(stop))
    else:
        assert sent == text


def test_a_false_start_of_a_stop_string_is_held_and_then_released():
    assert stream_of([b"a<", b"/", b"b", b"<"], ["</s>"]) == ["a", "", "</b", "", "<"]


def test_a_stop_is_seen_in_a_token_that_ends_inside_a_character():
    assert stream_of([b"ab.\xe8", b"\xaa\x9e"], ["."]) == ["ab", ""]


def test_a_character_cut_off_by_the_end_becomes_a_replacement_mark():
    assert stream_of([b"a", b"\xe8\xaa"]) == ["a", "", "\ufffd"]


def test_the_first_words_leading_space_survives_a_sentencepiece_decoder():
    tokenizer = Tokenizer(models.WordLevel({"▁the": 0, "▁bus": 1}, unk_token="▁the"))
    tokenizer.decoder = decoders.Metaspace()
    stream = Detokenizer(tokenizer.decode, [0], ())
    assert [stream.push(1), stream.push(0)] == [" bus", " the"]
