"""Quotes that enclose a cell, and quotes that only belong to a text."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphmill.files.readers import open_source
from graphmill_models.errors import InvalidInput
from tests.client.files.tables import values


def test_quoted_cell_keeps_its_line_breaks(read):
    table = read("a.csv", 'id,text\r\n1,"one\r\n\r\ntwo"\r\n2,three\r\n')
    assert [row["text"] for row in values(table)] == ["one\r\n\r\ntwo", "three"]


def test_tsv_without_quoting_keeps_its_quotes(read):
    table = read("a.tsv", 'id\ttext\n1\t"Great" film\n2\t"unclosed\n3\tfine\n')
    assert [row["text"] for row in values(table)] == ['"Great" film', '"unclosed', "fine"]


STRAY = ['"Best screen I own', "Awful, it broke", "Lovely", 'Too small at 13"', "Fine"]


def joined(header, form):
    """As a script writes it that knows nothing of quoting."""
    rows = (form.format(n=n, name="abcde"[n], text=text) for n, text in enumerate(STRAY))
    return "\n".join([header, *rows]) + "\n"


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("id\ttext", "{n}\t{text}"),
        ("name\ttext", "{name}\t{text}"),
        ("text\tstars", "{text}\t5\r\n"),
        ("name\ttext\tnote", "{name}\t {name}\t{text}"),
    ],
)
def test_stray_quotes_in_a_tsv_swallow_no_rows(read, header, form):
    table = read("a.tsv", joined(header, form))
    assert [row.get("note", row["text"]) for row in values(table)] == STRAY
    assert "--quotes" in table.notices[0]
    assert read("a.tsv", quotes=True).count == 2


def test_stray_quotes_in_a_tsv_swallow_no_cells_and_are_not_dropped(read):
    assert values(read("a.tsv", 'a\tb\n"Best\t13"\n')) == [{"a": '"Best', "b": '13"'}]
    table = read("a.tsv", 'id\ttext\n1\t"Wow"\n2\ta 13" screen\n')
    assert [row["text"] for row in values(table)] == ['"Wow"', 'a 13" screen']


def test_one_stray_quote_does_not_split_a_tsvs_quoted_cells(read):
    table = read("a.tsv", 'id\ttext\n1\t"one\ntwo"\n2\t"so" so\n')
    first, second = table.rows()
    assert (first.values["text"], second.error[:24]) == ("one\ntwo", "line 4 has a stray quote")


@pytest.mark.parametrize(
    ("header", "form"),
    [("id,text", "{n},{text}"), ("name,text", "{name},{text}"), ("text", "{text}")],
)
def test_stray_quotes_in_a_csv_are_refused_until_the_user_decides(read, header, form):
    with pytest.raises(
        InvalidInput, match=r"Best screen I own' on line 2 closes on line 5.*--no-q"
    ):
        read("a.csv", joined(header, form), ["text"])
    assert [
        row.values["text"] for row in read("a.csv", None, ["text"], quotes=False).rows()
    ] == STRAY
    assert read("a.csv", None, ["text"], quotes=True).count == 2


@pytest.mark.parametrize(
    "content",
    [
        'text\n"one\ntwo"\nthree\n',
        'name,text\nann,"I paid\nall of 1,000"\nbob,"a, b"\n',
        'name,text\nann,"Hello, you\nbob,Nice, it is 13"\ncy,e\n',
    ],
)
def test_cell_that_may_be_rows_is_reported(read, content):
    table = read("a.csv", content, ["text"])
    assert table.count == 2
    assert "on line 2 closes on line 3" in table.notices[0]


@pytest.mark.parametrize("delimiter", ",;\t")
@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    texts=st.lists(
        st.lists(st.sampled_from(["so ", "good", ", ", "; ", "\n", '"', "13", "text"])), max_size=5
    )
)
def test_prose_from_a_csv_writer_reads_back(tmp_path_factory, delimiter, texts):
    path = tmp_path_factory.mktemp("prose") / "a.csv"
    rows = [{"id": str(n), "text": "".join(words)} for n, words in enumerate(texts)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "text"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    with open_source(str(path)) as source:
        assert values(source.read(["text"])) == rows


def test_bad_csv_rows_keep_their_place_and_name_their_line(read):
    rows = list(read("a.csv", 'id,text\n1,a\n2,b,c\n3,"x" y\n4,d\n5\n').rows())
    assert [row.values["id"] for row in rows] == list("12345")
    assert "line 3 has 3 cells where the header has 2" in rows[1].error
    assert "line 4 has a stray quote" in rows[2].error
    assert rows[3].error is None
    assert rows[4].values["text"] == ""


def test_unclosed_quote_is_refused_instead_of_swallowing_rows(read):
    with pytest.raises(InvalidInput, match="line 3, has a stray quote"):
        read("a.csv", 'id,text\n1,a\n2,"b\n3,c\n4,d\n')
