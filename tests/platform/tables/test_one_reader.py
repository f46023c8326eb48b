"""A table is the same whole and in pieces, and its encoding the same when it learns and when it serves."""

import gzip
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_equal

import manyarms
from manyarms import InputError
from manyarms.tables import files, reader
from manyarms.tables.labelled import Labelled, LabelledSettings
from manyarms.tables.reader import TableFile, read_table
from manyarms_models.bandits.features import Encoding

FILE = Path("t")
ROWS = "arm,reward,note\n" + "a,1,x\nb,0,y\n" * 20_000


def whole():
    return [read_table(FILE)]


def in_pieces():
    return list(TableFile(FILE).pieces(dict.fromkeys(TableFile(FILE).column_names()), size=100_000))


both_ways = pytest.mark.parametrize("read", [whole, in_pieces])


@both_ways
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS + "Total,20000,x\n", "row 40002: this is a row of totals"),
        (ROWS + ",20000,\n\n", "row 40002: this is a row of totals"),
        (ROWS + "\n \na,1\n", "row 40004: it has 2 cell"),
        (ROWS + 'a,1,"x\n' + "a,1,x\n" * 1_000_000, "row 40002: a quote opens here and is never closed"),
        (b"a,b\n\x00\x8d,\xff\n", "not a text file"),
    ],
    ids=["Total", "gaps", "ragged", "quote", "binary"],
)
def test_the_same_faults_are_refused(read, content, message):
    FILE.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message):
        read()


@both_ways
@pytest.mark.parametrize("before", [ROWS[:16], ROWS], ids=["first", "late"])
def test_a_line_may_be_as_long_as_the_limit_and_no_longer(read, before, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 2**20)
    monkeypatch.setattr(files, "_CHUNK", 2**19)
    FILE.write_text(f"{before}a,1,{'x' * (2**20 - 4)}\n")
    assert len(read()[-1].cells["note"].iloc[-1]) == 2**20 - 4
    FILE.write_text(f"{before}a,1,{'x' * (2**20 - 3)}\n")
    with pytest.raises(InputError, match="a line is over 1 MiB"):
        read()


@both_ways
def test_late_rows_are_read_as_early_ones(read):
    document = "one line\n" * 10_000 + "the end"
    FILE.write_text(ROWS.replace(",", ";") + f'e\u0301;0,5;"{document}"\n')
    last = read()[-1]
    assert last.cells.iloc[-1].tolist() == ["é", "0,5", document]
    assert (last.numbers("reward")[-1], last.cells.index[-1]) == (0.5, 40_002)


def test_text_does_come_in_pieces():
    FILE.write_text(ROWS)
    pieces = in_pieces()
    assert len(pieces) == 3
    assert pd.concat(piece.cells for piece in pieces).equals(whole()[0].cells)


@both_ways
def test_parquet_may_be_gzipped_and_have_spaces_around_its_names(read):
    FILE.write_bytes(gzip.compress(pd.DataFrame({" a": [1, 2], "b": [3, 4]}).to_parquet()))
    assert read()[0].cells.to_dict("list") == {"a": [1, 2], "b": [3, 4]}


def test_a_file_s_encoding_serves_what_it_learnt_from():
    FILE.write_text("size,code\n1,7\n?,7.0\n4,?\nNA,x\n7,NA\n")
    learnt = Labelled.load(LabelledSettings(table=FILE, categorical="code"), {}).encode()
    assert learnt.recipe[1]["categories"] == ["", "7", "x"]
    served = [[1, 7], ["?", "7.0"], [4.0, "?"], ["NA", " x"], [7, "NA"]]
    contexts = pd.DataFrame(served, columns=["size", "code"])
    assert_equal(Encoding(learnt.recipe).encode(contexts), learnt.features)
    assert_equal(Encoding(learnt.recipe).encode(contexts.to_dict("records")), learnt.features)


def test_python_examples_and_stored_recipes_keep_markers_as_categories():
    assert_equal(Encoding.of({"code": ["?", "NA", None]}).encode({"code": "NA"}), [0, 0, 1, 1])
    assert_equal(Encoding([{"column": "code", "categories": ["", "x"]}]).encode({"code": "?"}), [0, 0])


def test_a_released_run_on_7_and_7_point_0_resumes_with_its_features():
    shutil.copytree(Path(__file__).with_name("released_run"), ".", dirs_exist_ok=True)
    assert "4 features" in manyarms.resume("run", progress=False)["data"]
    assert "3 features" in manyarms.check("run/experiment.yaml").data


@pytest.mark.parametrize("job", ["bandit", "fedex"])
def test_a_grid_reads_its_table_once_and_a_later_one_again(job, monkeypatch):
    reads = []
    monkeypatch.setattr(reader, "text_blocks", lambda *a: reads.append(a) or files.text_blocks(*a))
    FILE.write_text(ROWS[:1216])
    grid = {"job": job, "data": {"table": "t", "label": "arm"}, "seed": {"grid_search": [0, 1, 2]}}
    manyarms.check(grid)
    manyarms.check(grid)
    assert len(reads) == 2
