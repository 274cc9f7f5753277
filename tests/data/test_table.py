import duckdb
import numpy as np
import pytest

from robaudit.data import cells
from robaudit.data import table as reader
from robaudit.data.graphs import read_edges
from robaudit.data.table import read_table
from robaudit.errors import InputError

CLEAN = "name,age,share\nAnn,31,0.25\nBo,45,0.125\nCy,27,1\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(params=["whole", "in blocks"])
def blocks(request, monkeypatch):
    """A wide table takes another way to duckdb."""
    if request.param == "in blocks":
        monkeypatch.setattr(cells, "BLOCK", 1)


def read(folder, text, name="t.csv", expected=()):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(folder / name, expected)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2).rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
        CLEAN.replace("\n", "\n\n  \n,,\n"),
        CLEAN.replace("name,age,share", "Name , AGE,Share"),
        CLEAN.replace("0.25", '"0,25"').replace("0.125", '"0,125"'),
        CLEAN.replace("0.25", "2.5E-01"),
        GERMAN,
        "sep=;\n" + GERMAN,
        "Survey, of 2024\n\n" + GERMAN,
        "Survey,,\nExported,today,\n" + CLEAN,
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(blocks, tmp_path, text):
    table = read(tmp_path, text)
    assert len(table.names) == 3
    assert table.column(table.find("name")).tolist() == ["Ann", "Bo", "Cy"]
    assert table.numbers(table.find("age")).tolist() == [31, 45, 27]
    assert table.numbers(table.find("share")).tolist() == [0.25, 0.125, 1]


def test_text_is_kept_as_it_is(blocks, tmp_path):
    table = read(tmp_path, 'a,b\n#1,"x, ""y""\nz"\n?,\n', name="it's [a]*.csv")
    assert table.column("a").tolist() == ["#1", "?"]
    assert table.column("b").tolist() == ['x, "y"\nz', ""]
    assert table.place(1).endswith("row 1 (line 4)")


@pytest.mark.parametrize("piece", [1, 50, 1 << 18])
@pytest.mark.parametrize(("late", "number"), [("7", 7), ("n/a", np.nan), ("", np.nan), ('"0,5"', 0.5)])
def test_a_cell_far_below_the_first_rows_is_read_like_them(monkeypatch, tmp_path, piece, late, number):
    monkeypatch.setattr(reader, "_PIECE", piece)
    table = read(tmp_path, "a,b\n" + "1,x\n,\n\n" * 150 + f"{late},y\n ")
    assert np.array_equal(table.values["a"], [1] * 150 + [number], equal_nan=True)
    assert table.column("a")[-1] == (late if np.isnan(number) else number)
    assert table.column("b").tolist() == ["x"] * 150 + ["y"]


def test_an_expected_name_finds_the_header_below_lines_as_wide_as_it(tmp_path):
    assert read(tmp_path, "Model,v2\nlabel,risk\n1,0.5\n", expected=["label"]).names == ["label", "risk"]


def test_parquet(blocks, tmp_path):
    duckdb.sql("SELECT * FROM (VALUES ('a', 1.5, true), (NULL, NULL, false)) t(name, x, flag)").write_parquet(
        str(tmp_path / "t.parquet")
    )
    table = read_table((tmp_path / "t.parquet").rename(tmp_path / "it's [a]*.parquet"))
    assert table.column("name").tolist() == ["a", ""]
    assert np.array_equal(table.values["x"], [1.5, np.nan], equal_nan=True)
    assert table.numbers("flag").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("name,age,share\n", "no rows"),
        ("1,2,3\n4,5,6\n", "add a header"),
        ("share,share\n1,2\n", "two columns are named"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("Title\n\n" + CLEAN.replace("45,", ""), r"row 1 \(line 5\) has 2 cell"),
        (CLEAN.replace("0.125", "0,125"), r"row 1 \(line 3\) has 4 cell"),
        (CLEAN.replace("0.125", "n/a"), r"row 1 \(line 3\).*'n/a', which is not a number"),
        (CLEAN.replace("0.125", "12%"), "percent"),
        ("age;share\n1;1,234\n2;2,500\n", "decimal mark or group thousands"),
        ("age;share\n1;77.516\n2;12\n", "decimal mark or group thousands"),
        ('age,share\n1,2\n3,"4\n5,6\n', "damaged or not a table"),
        ("age;share\n1,5;1.234\n", "decimal mark or group thousands"),
        (CLEAN.replace("share", "shares"), "did you mean 'shares'"),
        ("share" + ",c" * 25_000 + "\n", "the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_gets_its_cause(blocks, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table = read(tmp_path, text)
        table.numbers(table.find("share"))


def test_a_file_that_is_no_parquet(tmp_path):
    with pytest.raises(InputError, match="damaged or not a table"):
        read(tmp_path, CLEAN, name="t.parquet")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("w" * 2_000_001 + ",0\n", "line 202 passes the limit"),
        ('"w,0\n' + ("v" * 999 + ",0\n") * 2100, "after line 201"),
    ],
    ids=["long line", "open quote"],
)
def test_an_endless_row_is_refused_and_not_dropped(blocks, tmp_path, last, message):
    (tmp_path / "t.csv").write_text("a,label\n" + "v,0\n" * 200 + last)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.csv")


def test_a_line_may_be_longer_than_python_s_usual_cell(tmp_path):
    names = [f"{'a' * 50}{number}" for number in range(2600)]
    (tmp_path / "t.csv").write_text(",".join(names) + "\n" + ",".join(map(str, range(2600))))
    table = read_table(tmp_path / "t.csv")
    assert [table.numbers(name)[0] for name in names] == list(range(2600))


def test_the_ends_of_edges_go_by_their_names(tmp_path):
    (tmp_path / "t.csv").write_text("Id,Target,Source\n0,2,1\n1,0,2\n")
    assert read_edges(tmp_path / "t.csv", 3).tolist() == [[1, 2], [2, 0]]
