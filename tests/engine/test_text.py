from hypothesis import given, settings
from hypothesis import strategies as st

from llama_cpp._engine.text import TextStream

TEXTS = st.text("ab\n é🙂", max_size=12)


def run(chunks, stops):
    stream, pieces = TextStream(stops), []
    for token, data in enumerate(chunks):
        pieces += stream.push(token, data)
        if stream.matched:
            break
    return pieces + stream.flush()


@settings(derandomize=True, max_examples=500, deadline=None)
@given(TEXTS, st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3), st.sets(st.integers(0, 48)))
def test_the_pieces_join_to_the_text_before_the_first_stop_seen(text, stops, cuts):
    data = text.encode()
    ends = sorted({min(cut, len(data)) for cut in cuts} | {len(data)})
    expected = text
    for end in ends:
        so_far = data[:end].decode(errors="ignore")
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(found)]
            break
    pieces = run([data[a:b] for a, b in zip([0, *ends], ends, strict=False)], stops)
    assert "".join(piece.text for piece in pieces) == expected
    tokens = [token for piece in pieces for token in piece.tokens]
    assert tokens == list(range(len(tokens)))


def test_only_what_may_become_a_stop_is_held_back():
    stream = TextStream(["END"])
    released = [[piece.text for piece in stream.push(0, data)] for data in (b"a", b"E", b"N", b"x", b"E")]
    assert released == [["a"], [], [], ["E", "N", "x"], []]
    assert [piece.text for piece in stream.flush()] == ["E"]
