import bz2
import csv
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparcel as sp
from sparcel.data import read_table, rows, sources

CLEAN = "user,item,price,city\n1,0104257,1234.5,Zürich\n22,1853728,-0.25,São Paulo\n3,0000001,7,Oslo\n"
TABLE = {
    "user": [1, 22, 3],
    "item": ["0104257", "1853728", "0000001"],
    "price": [1234.5, -0.25, 7.0],
    "city": ["Zürich", "São Paulo", "Oslo"],
}
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, *args, **options):
        path = tmp_path / "table (copy).txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return {name: column.tolist() for name, column in read_table(path, *args, **options).items()}

    return read


def zipped(*names):
    with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return held.getvalue()


def parquet(table):
    pq.write_table(pa.table(table), held := io.BytesIO())
    return held.getvalue()


FORMS = {
    "clean": CLEAN,
    **{f"separated by {mark!r}": CLEAN.replace(",", mark) for mark in ("\t", ";", "|", "::", ", ", " , ")},
    **{
        f"lines end in {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",\n", "\n \n", "\n,,,\n")
    },
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")},
    **{name: pa.compress(CLEAN.encode(), name, asbytes=True) for name in ("zstd", "lz4")},
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
    "zip": zipped("folder/table.csv", "__MACOSX/folder/._table.csv"),
    "parquet": parquet(TABLE),
    "no last line end": CLEAN.strip(),
    "separators after rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator after the header only": HEADER + ",\n" + BODY,
    "all quoted": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "aligned": CLEAN.replace("São Paulo", '"São Paulo"').replace(",", "   "),
    "title": "Sales, March 2024\n\n" + CLEAN,
    "padded title": "Sales,,,\nRows:,3,,\n,,,\n" + CLEAN,
    "underlined header": HEADER + "\n----,----,-----,----\n" + BODY,
    "totals": CLEAN + "Total,,1241.25,\n",
    "totals with decimal commas": GERMAN + "Summe:;;1.241,25;\n",
    "group names": "ids,,facts,\n" + CLEAN,
    "comments": "# made by a script\n# " + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234,5", "1.234,5"),
    "thousands spaces": GERMAN.replace("1234,5", "1\u00a0234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "exponents and signs": CLEAN.replace("1234.5", "+1.2345E+03").replace("-", "\u2212"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    found = read(FORMS[form])
    assert found == TABLE
    assert [type(column[0]) for column in found.values()] == [int, str, float, str]


@pytest.mark.parametrize("mark", [",", ";", "\t", "::"])
@pytest.mark.parametrize("title", ["", "Sales\n", "Sales, March\n\n"])
def test_with_no_header_columns_are_numbered_or_named_by_the_caller(read, mark, title):
    text = title + BODY.replace(",", mark)
    assert read(text) == dict(zip("0123", TABLE.values(), strict=True))
    assert read(text, ["2"]) == {"2": TABLE["price"]}
    assert read(text, {"u": str, "i": int}) == {"u": ["1", "22", "3"], "i": [104257, 1853728, 1]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5;2,5\n3,5;4\n", {"0": [1.5, 3.5], "1": [2.5, 4]}),
        ("1,a|b\n2,c|d\n", {"0": [1, 2], "1": ["a|b", "c|d"]}),
        ("1::A, The::x|y\n2::B, The::x|z\n", {"0": [1, 2], "1": ["A, The", "B, The"], "2": ["x|y", "x|z"]}),
        ('1::"Al" Live\n2::12" Mix\n', {"0": [1, 2], "1": ['"Al" Live', '12" Mix']}),
        ('a,b\r\n1,"x,\r\n""y"""\r\n2,z\r\n', {"a": [1, 2], "b": ['x,\n"y"', "z"]}),
        ("name\nAnn Lee\nBob Ray\n", {"name": ["Ann Lee", "Bob Ray"]}),
        ("Sales\n\na b\n1 2,5\n3 4\n", {"a": [1, 3], "b": [2.5, 4]}),
        ("1 2,5\n3 4,5\n", {"0": [1, 3], "1": [2.5, 4.5]}),
        ("1,04X\n2,015\n3,044\n", {"0": [1, 2, 3], "1": ["04X", "015", "044"]}),
        ("word,n\nthe,9\nof,7\ntotal,2\n", {"word": ["the", "of", "total"], "n": [9, 7, 2]}),
        ("5\n6\n", {"0": [5, 6]}),
        ("0 1\n0 2\n", {"0": [0, 0], "1": [1, 2]}),
        (",a\n0,5\n1,6\n", {"0": [0, 1], "a": [5, 6]}),
        (",a,b\n0,5,x\n1,6,y\n", {"0": [0, 1], "a": [5, 6], "b": ["x", "y"]}),
        ("u1,i1\nu2,i2\n", {"0": ["u1", "u2"], "1": ["i1", "i2"]}),
        ("who,what\nu1,i1\nu2,i2\n", {"who": ["u1", "u2"], "what": ["i1", "i2"]}),
        ("ann,likes,bob\ncy,likes,di\n", {"0": ["ann", "cy"], "1": ["likes", "likes"], "2": ["bob", "di"]}),
        ("a;b\n1.234;0,5\n2.345;1\n", {"a": [1234, 2345], "b": [0.5, 1]}),
        ("a,b\n1.234,1\n2.345,1\n", {"a": [1.234, 2.345], "b": [1, 1]}),
        ("a,b\n9007199254740993,TRUE\n1,false\n", {"a": [2**53 + 1, 1], "b": [True, False]}),
        ("a,b\n18446744073709551615,5\n1,C7\n2,6\n", {"a": [str(2**64 - 1), "1", "2"], "b": ["5", "C7", "6"]}),
        ("a,b\nNA,2024-01-31\nDE,31.01.2024\n", {"a": ["NA", "DE"], "b": ["2024-01-31", "31.01.2024"]}),
    ],
)
def test_small_tables(read, text, expected):
    assert read(text) == expected


def test_missing_numbers_are_nan_and_no_row_is_lost(read):
    found = read("1,,,\n2,5,x,7\n3,n/a,,8\n4,6,y,9\n")
    np.testing.assert_array_equal(found["1"], [np.nan, 5, np.nan, 6])
    assert (found["0"], found["2"]) == ([1, 2, 3, 4], ["", "x", "", "y"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("user,item\n", "no rows"),
        ("a,b\n1,2\n\n3\n4,5\n", "line 4 has 1 cell"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cell"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 cell"),
        ("a b\n1 2 3\n4 5 6\n".replace(" ", "\t"), "line 1 has 2 cell"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3 opens a quote"),
        ('t\n\na,b\n1.5,"x\ny"\n\n2,x\n#DIV/0!,x\n', "line 8: '#DIV/0!' in the column 'a' is not a number"),
        ("a,b\n1,2\n,\n3,4\n5,6\na,b\n", "line 6: 'a'"),
        ("a,b\nkg,m\n1,2\n3,4\n", "line 2: 'kg'"),
        ("a;b\n1;1.234\n2;2.345\n", "line 2: '1.234'.*decimal="),
        ('a,b\n1,5\n2,"2,345"\n', "line 3: '2,345'.*decimal="),
        ("a;b\n1;1,5\n2;2.5\n3;3,5\n", "line 3: '2.5'.*decimal mark"),
        ("price\n1,5\n2,5\n", "line 2 may be two cells"),
        ("name,2019,2020\nx,5,6\ny,7,8\n", "line 1 may be a header"),
        ("1,2,five\n3,4,5\n6,7,8\n", "line 1 may be a header"),
        ("a,b\n9007199254740993,1\n,2\n", "line 2.*lose digits"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ('{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "JSON"),
        (gzip.compress(CLEAN.encode())[:-9], "Truncated"),
        (parquet(TABLE)[:-9], "Parquet"),
        (zipped("a.csv", "b.csv"), "archive of 2"),
        (zipped("[Content_Types].xml"), "spreadsheet"),
        (np.random.default_rng(0).bytes(3000), "neither text nor Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_damaged_or_ambiguous_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(sp.FormatError, match=f"table .copy..txt: .*{message}"):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("a;b\n1;1.234\n", decimal=",")["b"] == [1234]
    assert read("a;b\n1;1.234\n", decimal=".")["b"] == [1.234]
    assert read("price\n1,5\n2,5\n", separator=";") == {"price": [1.5, 2.5]}
    assert read("name,2019,2020\nx,5,6\n", header=True) == {"name": ["x"], "2019": [5], "2020": [6]}
    assert read("a,b\n1,2\n", dict.fromkeys("xy", str), header=False) == {"x": ["a", "1"], "y": ["b", "2"]}
    assert read("a,b\n1,ő\n".encode("cp1250"), encoding="cp1250")["b"] == ["ő"]
    with pytest.raises(sp.FormatError, match="line 2 is not utf-8"):
        read(FORMS["cp1252"], encoding="utf-8")


def test_the_wanted_names_find_the_header_or_show_that_there_is_none(read):
    assert read("Made by,Ann\n\nuser,item\n1,2\n", ["item", "user"]) == {"item": [2], "user": [1]}
    assert read("guest,5\n12,6\n13,7\n", {"user": str}) == {"user": ["guest", "12", "13"]}


def test_a_guess_is_logged(read, caplog):
    read(CLEAN)
    assert not caplog.text
    assert read(("a,b\n" + "1,x\n" * 100_000 + "2,Москва\n3,Казань\n").encode("cp1251"))["b"][-1] == "Казань"
    assert "encoding=" in caplog.text
    assert read("name,city\nAnn,Oslo\nBob,Rome\n") == {"name": ["Ann", "Bob"], "city": ["Oslo", "Rome"]}
    assert "header=" in caplog.text
    assert read("u1,\nu2,1.2E+11\nu3,5\n", {"a": str, "b": str})["a"] == ["u2", "u3"]
    assert "'u1', was taken for a title" in caplog.text and "a spreadsheet has rounded" in caplog.text
    assert read("n,price,size\n" + "1,$2.50,38\n2,$3,40\n3,$4,M\n" * 3)["price"][0] == "$2.50"
    assert "line 2: '$2.50' in the column 'price'" in caplog.text and "line 4: 'M'" in caplog.text


@pytest.mark.parametrize("save", [lambda table: pd.DataFrame(table).to_csv(index=False), parquet])
def test_columns_are_found_by_name_and_given_a_type(read, save):
    content = save({"Rating": [4.0, 5.0], "movieId": [7, 8], "User-ID": [1, 2]})
    found = read(content, {"user": str, "item|movie": None, "rating": int})
    assert repr(found) == repr({"user": ["1", "2"], "item": [7, 8], "rating": [4, 5]})
    with pytest.raises(sp.FormatError, match=r"no columns match 'time'.*movieId"):
        read(content, ["user", "time"])
    with pytest.raises(sp.FormatError, match=r"4\.5"):
        read(save({"a": [4.5, 5.0], "b": [1, 2]}), {"a": int})


def test_parquet_lists_nulls_and_folders(tmp_path):
    for part, table in enumerate([{"tags": [[1, 2], []], "n": [1, None]}, {"tags": [[3]], "n": [2]}]):
        (tmp_path / f"part-{part}.parquet").write_bytes(parquet(table))
    found = read_table(tmp_path)
    assert (found["tags"].values.tolist(), found["tags"].offsets.tolist()) == ([1, 2, 3], [0, 2, 2, 3])
    np.testing.assert_array_equal(found["n"], [1, np.nan, 2])


@pytest.mark.parametrize("seed", range(60))
def test_what_the_csv_module_writes_comes_back(read, seed):
    rng = np.random.default_rng(seed)
    count, pieces = (
        rng.integers(2, 30),
        ["a", "b c", "é", *(['"', ",", ";", "\n", "|", "\t", "::"] if seed % 2 else [])],
    )
    makers = [
        lambda: int(rng.integers(-999, 99999)),
        lambda: float(rng.normal() * 10.0 ** rng.integers(-8, 8)),
        lambda: f"0{rng.integers(999)}",
        lambda: "x" + "".join(rng.choice(pieces, 3)) + "y",
    ]
    table = {f"c{k}": [makers[k]() for _ in range(count)] for k in rng.permutation(4)[: rng.integers(2, 5)]}
    writer = csv.writer(held := io.StringIO(), delimiter=",;\t|"[rng.integers(4)], quoting=int(seed % 3 == 0))
    writer.writerows([table, *zip(*table.values(), strict=True)])
    assert read(held.getvalue()) == table


def test_public_ratings_read_as_pandas_reads_them(data):
    path = data / "movietweetings" / "ratings.dat.gz"
    expected = pd.read_csv(path, sep="::", header=None, engine="python", dtype={1: str})
    found = read_table(path)
    assert [column.tolist() for column in found.values()] == [expected[k].tolist() for k in range(4)]


def test_a_missing_file_and_one_past_the_limit_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(sp.FormatError, match="No such file"):
        read_table(tmp_path / "nothing.csv")
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    with pytest.raises(sp.FormatError, match="stream it"):
        read(gzip.compress(b"1,2\n" * 1000))


def test_only_read_table_needs_the_extra():
    script = """
import sys
sys.modules["pyarrow"] = None
from sparcel.data import Vocabulary, read_table
print(Vocabulary().add(["a", "b", "a"]))
read_table("a.csv")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[0 1 0]\n" and "SparcelError: read_table needs the `data` extra" in done.stderr


@pytest.mark.parametrize("end", ["", "Total;;9,5\n"])
def test_a_decimal_comma_in_every_row_is_not_the_separator(tmp_path, end):
    (tmp_path / "table").write_text("user;item;y\nann;Heat;4,5\nbob;Up;3,5\ncy;Up;1,5\n" + end)
    assert read_table(tmp_path / "table")["y"].tolist() == [4.5, 3.5, 1.5]


@pytest.mark.parametrize("cell", ["3|17|22", "3;17;22"])
def test_the_wanted_names_tell_the_separator_from_that_of_lists(read, cell):
    assert read("user,items\n" + f"7,{cell}\n" * 50, ["user", "items"])["items"] == [cell] * 50


@pytest.mark.parametrize(("row", "doubts"), [("u7\t3,17,22\n", 1), ("7\t3,5\n", 0), ("7,\t3\n", 0)])
def test_a_separator_that_leaves_tabs_in_every_row_is_pointed_out(read, caplog, row, doubts):
    read(row * 50, ["user", "items"])
    assert caplog.text.count("tabs would do too") == doubts


def test_the_header_of_savetxt_names_the_wanted_columns(tmp_path):
    np.savetxt(tmp_path / "table", [[1, 100], [2, 200], [3, 300]], "%d", header="user item")
    np.testing.assert_equal(
        read_table(tmp_path / "table", ["item", "user"]), {"item": [100, 200, 300], "user": [1, 2, 3]}
    )
    assert list(read_table(tmp_path / "table")) == ["0", "1"]


@pytest.mark.parametrize(("comment", "doubts"), [("sorted by user", 1), ("columns: user item rating", 0)])
def test_a_comment_in_prose_is_no_header(read, caplog, comment, doubts):
    assert read(f"# {comment}\n1 2 3\n4 5 6\n7 8 9\n", ["user"]) == {"user": [1, 4, 7]}
    assert caplog.text.count("taken for a comment") == doubts


def test_ids_that_pandas_saved_as_floats_keep_their_digits_or_are_pointed_out(read, caplog):
    frame = pd.DataFrame({"user": [7, None, 12345678901], "share": [0.5, 1, 2]})
    found = read(frame.to_parquet(), {"user": str, "share": str})
    assert found == {"user": ["7", "", "12345678901"], "share": ["0.5", "1", "2"]} and not caplog.text
    assert read(frame.to_csv(index=False), {"user": str})["user"][0] == "7.0" and "saved as a float" in caplog.text


def test_a_folder_keeps_the_spelling_of_its_partitions_and_names_the_columns_that_it_leaves_out(tmp_path, caplog):
    for film, columns in {"007": {"a": [1]}, "7": {"a": [2], "b": [5]}}.items():
        (folder := tmp_path / f"film={film}" / "month=01").mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / "part.parquet")
    np.testing.assert_equal(read_table(tmp_path), {"a": [1, 2], "film": [7, 7], "month": [1, 1]})
    assert "lacks the columns ['b']" in caplog.text
    np.testing.assert_equal(read_table(tmp_path, {"Film": str, "month": None}), {"Film": ["007", "7"], "month": [1, 1]})


def test_rows_between_two_stray_quotes_are_pointed_out(read, caplog):
    assert read('id\ttitle\n1\t"Hello\n2\tUp\n3\t7"\n4\tHeat\n5\tJaws\n')["id"] == [1, 4, 5]
    assert "line 2 has a quoted cell" in caplog.text


@pytest.mark.parametrize("separator", ",;\t|")
def test_both_parsers_read_quotes_alike(separator):
    rng, compared = np.random.default_rng(0), 0
    cells = ["a", " b ", "", '""', '"c"', f'"d{separator}e"', '" f"', '"g""h"', '""""', 'i"j', ' "k"', '"l" ', '"m']
    for _ in range(300):
        text = "".join(separator.join(row) + "\n" for row in rng.choice(cells[: rng.integers(5, 14)], (3, 2)))
        table = rows.Table(text.encode(), separator, 1, ["x", "y"], 2)
        if found := rows._plain_columns(table):
            compared += 1
            assert [*map(list, zip(*(c.to_pylist() for c in found), strict=True))] == [r.cells for r in table.rows()]
    assert 100 < compared < 300


def test_a_folder_may_store_its_partitions_column_too(tmp_path):
    for city in ("Oslo", "Rome"):
        (tmp_path / f"city={city}").mkdir()
        pq.write_table(pa.table({"city": pa.array([city]).dictionary_encode()}), tmp_path / f"city={city}" / "part")
    assert read_table(tmp_path, {"city": str})["city"].tolist() == ["Oslo", "Rome"]


def test_a_file_that_lacks_its_partitions_column_takes_it_from_its_folder(tmp_path):
    for city, own in {"Oslo": {"city": pa.array(["Oslo"]).dictionary_encode()}, "Rome": {}}.items():
        (tmp_path / f"city={city}").mkdir()
        pq.write_table(pa.table({"x": [1], **own}), tmp_path / f"city={city}" / "part")
    assert read_table(tmp_path)["city"].tolist() == ["Oslo", "Rome"]


def test_a_folder_that_polars_partitioned_is_read(tmp_path):
    columns = {"day": [1, 1, 2], "film": ["007", "7", "7"], "rating": [1.5, 2.0, 3.0]}
    pl.DataFrame(columns).write_parquet(folder := tmp_path / "run=3" / "ratings", partition_by=["day", "film"])
    np.testing.assert_equal(read_table(folder), columns)
    assert read_table(folder, {"day": str})["day"].tolist() == ["1", "1", "2"]
