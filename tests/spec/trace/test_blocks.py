import json

import pytest

from control_plane.errors import BadInput
from control_plane.spec.trace import TraceOptions
from control_plane.spec.workload import load_workload, parse_workload

IDS = [[0, 1, 2], [0, 3], [4]]


def lines(ids=IDS, lengths=(1100, 1024, 30), **more):
    rows = enumerate(zip(lengths, ids, strict=True))
    return "".join(
        json.dumps({"timestamp": 2 * at, "input_length": length, "hash_ids": row_ids, **more}) + "\n"
        for at, (length, row_ids) in rows
    )


def read(text, **options):
    return parse_workload(text.encode(), "trace", TraceOptions(**options)).replay


def ids_of(trace):
    return [trace.blocks.ids_of(row) for row in range(len(trace))]


def test_mooncake_has_blocks_of_512_tokens_and_milliseconds():
    trace = read(lines())
    assert (ids_of(trace), trace.blocks.tokens, trace.duration_s) == (IDS, 512, 0.004)


def test_bailian_has_blocks_of_16_tokens_and_seconds():
    trace = read(lines(lengths=(40, 32, 3), chat_id=7, parent_chat_id=-1))
    assert (ids_of(trace), trace.blocks.tokens, trace.duration_s) == (IDS, 16, 4)


@pytest.mark.parametrize("cells", [('"[0, 1, 2]"', '"[0, 3]"', "[4]"), ("0 1 2", "0.0 3.0", "4")])
def test_in_csv_the_ids_share_a_cell_and_follow_their_rows(cells):
    rows = [
        f"{at},{length},{cell}" for at, length, cell in zip((3, 2, 1), (1100, 1024, 30), cells, strict=True)
    ]
    assert ids_of(read("\n".join(["timestamp,input_length,hash_ids", *rows]))) == IDS[::-1]


def test_ids_may_be_hashes_or_missing():
    first, second, third = ids_of(read(lines([["9f3a", 2**64 - 1, 5], ["9f3a", 2**64 - 2], None])))
    assert first[0] == second[0] and first[1] != second[1] and third == []


def test_ids_may_be_written_with_a_point():
    assert ids_of(read(lines([[0.0, 1.0, 2.0], [0, 3], [4.0]]))) == IDS


def test_a_row_of_totals_is_refused_though_its_label_is_in_an_unread_column():
    with pytest.raises(BadInput, match="line 4 is a row of totals"):
        read("chat_id,timestamp,input_length\n1,1,40\n2,2,32\nTotal,3,72\n")


def test_ids_that_cannot_be_placed_are_left_with_a_note():
    for trace in (read(lines([[1], [1], [1]], (9, 900, 90_000))), read(lines(), prompt_column="none")):
        assert trace.blocks is None and any("hash_ids were not read" in note for note in trace.notes)


def test_what_is_no_list_of_ids_is_refused():
    with pytest.raises(BadInput, match=r"line 2: 'hash_ids'.*not an id"):
        read(lines([[0, 1, 2], [[0], 3], [4]]))


def test_the_ids_are_part_of_the_fingerprint():
    assert read(lines()).fingerprint != read(lines([[0, 1, 2], [5, 3], [4]])).fingerprint


def test_a_shared_prefix_takes_their_place_for_every_model(tmp_path):
    (tmp_path / "t.jsonl").write_text(lines(model="a") + lines(model="b"))
    (tmp_path / "w.yaml").write_text("trace: t.jsonl\nshared_prefix: {tokens: 100}")
    workload = load_workload(tmp_path / "w.yaml")
    assert workload.replay.blocks is None and workload.for_model("a").replay.blocks is None
    assert ids_of(load_workload(tmp_path / "t.jsonl").for_model("b").replay) == IDS
