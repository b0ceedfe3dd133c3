import contextlib
import json
import random

import pytest

from shardbench.config.columns import Row
from shardbench.config.data_files import read_rows
from shardbench.config.text_files import SAMPLE_BYTES
from shardbench.schema.errors import BadInput
from shardbench.schema.settings import Settings
from shardbench.schema.spec import WINDOW
from support.mutations import mutated

PAIRS = [Row("one, two", "é"), Row("a\nb", "c")]
CSV = 'input,target\n"one, two",é\n"a\nb",c\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(tmp_path / name, Settings(world_size=2, **settings)).kept

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.encode("utf-16-le")),
        ("a.csv", CSV.encode("utf-16-be")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", CSV.replace("\n", "\r\n")),
        ("a.csv", 'My "pairs, 2026\n\n' + CSV),
        ("a.csv", "Text,\n" + CSV),
        ("a.csv", 'sep=;\r\n"Input";"Target"\r\none, two;é\r\n;\r\n"a\r\nb";c'.encode("cp1252")),
        ("a.csv", "\n" + CSV.replace("input,target", " Input ,TARGET") + ",\n\n"),
        ("a.csv", 'input;target\none, two;é\n"a\nb";c'),
        ("a.csv", '"input", "target"\n"one, two", "é"\n"a\nb",  "c"'),
        ("a.csv", 'id; "input"; "target"\n1; "one, two"; é\n2; "a\nb"; c'),
        ("a.tsv", 'id\tprompt\tresponse\n1\tone, two\té\n2\t"a\nb"\tc'),
        ("a.jsonl", '{"input": "one, two", "target": "é"}\n\n{"target": "c", "input": "a\\nb", "id": 2}'),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(read, name, content):
    assert read(name, content) == PAIRS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет мир, как дела", "cp1251"), ("你好世界，今天天气很好", "gbk"), ("Größe, mañana, 5 €", "cp1252")],  # noqa: RUF001
)
def test_other_encodings_are_read_as_what_they_are(read, text, encoding):
    assert read("a.txt", text.encode(encoding)) == [Row(text, None)]


ENGLISH = "The quick brown fox jumps over the lazy dog.\n" * 200


@pytest.mark.parametrize("around", ["", ENGLISH], ids=["alone", "among English"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It costs £5", "cp1252"),
        ("5 µm × 3 ½", "cp1252"),  # noqa: RUF001
        ("Rødgrød med fløde på æbleøen.", "cp1252"),
    ],
)
def test_one_western_line_that_is_not_ascii_is_read_as_what_it_is(read, text, encoding, around):
    assert Row(text, None) in read("a.txt", f"{around}{text}\n{around}".encode(encoding))


def test_an_encoding_that_is_not_unicode_is_named_with_the_way_to_choose_another(tmp_path):
    (tmp_path / "a.txt").write_bytes(f"{ENGLISH}Příliš\n".encode("cp1250"))
    assert "as Windows-1252 (encoding= chooses another)" in str(read_rows(tmp_path / "a.txt", Settings(world_size=2)))


def test_utf_8_may_begin_beyond_the_part_that_is_examined(read):
    assert read("a.txt", "a" * SAMPLE_BYTES + "\né")[1] == Row("é", None)


def test_the_encoding_can_be_given(read):
    assert read("a.txt", b"\xe0 \xe7a", encoding="cp1252") == [Row("à ça", None)]
    assert read("a.txt", b"\xe4\xe0", encoding="cp1251") == [Row("да", None)]


def test_text_gives_a_row_per_line(read):
    assert read("a.txt", "one\n\n two \r\n") == [Row("one", None), Row("two", None)]


def test_tsv_with_no_quoting_keeps_its_quotes(read):
    assert read("a.tsv", 'input\ttarget\n"Hi" she said\tb\n') == [Row('"Hi" she said', "b")]


def test_the_columns_taken_and_the_rows_left_out_are_said(tmp_path):
    (tmp_path / "a.csv").write_text("input,correction\na,b\n,c\n")
    said = str(read_rows(tmp_path / "a.csv", Settings(world_size=2)))
    assert said == "read 1 rows, with input from 'input' and no target column; left out 1 with no input."


@pytest.mark.parametrize(("name", "row"), [("a.tsv", "{}\t1"), ("a.csv", '"{}",1')])
def test_a_row_that_names_columns_is_not_taken_for_the_header(read, name, row):
    text = "Check the source, input, output, and ground"
    assert read(name, f"text{row[-2]}label\n{row.format(text)}") == [Row(text, None)]


def test_a_null_input_is_left_out(read):
    assert read("a.jsonl", '{"text": null}\n{"text": "a"}') == [Row("a", None)]


def both_formats(names):
    """One row, whose every cell holds its column's name."""
    record = {name: name for name in names.split(",")}
    return [("a.csv", f"{names}\n{names}"), ("a.jsonl", json.dumps(record))]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("text,source", Row("text", None)),
        ("source,prompt,response", Row("prompt", "response")),
        ("id,source", Row("source", None)),
        ("source,target,language", Row("source", "target")),
        ("input,target,source", Row("input", "target")),
        ("input,instruction,output,text", Row("instruction\n\ninput", "output")),
        ("instruction,context,response,category", Row("instruction\n\ncontext", "response")),
        ("instruction,output,source", Row("instruction", "output")),
        ("prompt,completion,text", Row("prompt", "completion")),
        ("instruction,output,text", Row("instruction", "output")),
        ("source,output,lang", Row("source", "output")),
        ("input,output,target", Row("input", "target")),
    ],
)
def test_columns_are_taken_as_data_sets_mean_them(read, names, expected):
    assert [read(*file) for file in both_formats(names)] == [[expected]] * 2


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("prompt,text", "the input could be 'prompt' or 'text'. Choose with input_column=prompt"),
        ("text,source,target", "the input could be 'source' or 'text'"),
        ("content,source", "among: content, source"),
        ("question,source,target", "'source' may only say where a row is from"),
    ],
)
def test_columns_that_could_be_either_are_asked_about(read, names, words):
    for file in both_formats(names):
        with pytest.raises(BadInput, match=words):
            read(*file)


def test_a_source_that_hardly_varies_is_never_the_text(read):
    def rows(name):
        return f"{name},source,target\n" + "".join(f"q{n},wikipedia,a{n}\n" for n in range(6))

    assert [read("a.csv", rows(name))[0] for name in ("text", "instruction")] == [Row("q0", "a0")] * 2
    with pytest.raises(BadInput, match="may only say where a row is from"):
        read("a.csv", rows("id"))


def test_a_stray_key_makes_no_target_and_a_stray_quote_joins_no_rows(read):
    assert read("a.jsonl", '{"text": "a"}\n' * 9 + '{"text": "a", "response": "b"}') == [Row("a", None)] * 10
    assert len(read("a.csv", 'input,target\na, "unclosed\nb,c\nd, e"\nf,g')) == 4


def test_columns_can_be_joined(read):
    assert read("a.csv", "Title\nq,a,b\n1,2,3\n4,,6", input_column="a+q") == [Row("2\n\n1", None), Row("4", None)]
    assert read("a.csv", "a,b,a+b\n1,2,3", input_column="a+b") == [Row("3", None)]


def test_a_quote_after_a_space_may_be_part_of_the_text(read):
    assert read("a.csv", 'input, target\na, "Hi" she said') == [Row("a", '"Hi" she said')]


def test_targets_may_be_numbers_or_missing_and_the_empty_ones_are_counted(tmp_path):
    targets = ["", *(f', "target": {value}' for value in ('"b"', "4", "1.50", "false", "null", "NaN"))]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"input": "a"{target}}}\n' for target in targets))
    rows = read_rows(tmp_path / "a.jsonl", Settings(world_size=2))
    assert [row.target for row in rows.kept] == ["", "b", "4", "1.50", "false", "", ""]
    assert str(rows).endswith("target from 'target'; the target is empty in 3.")


def test_columns_can_be_chosen(read):
    content = "de,en,target\nHund,dog,x\n"
    assert read("a.csv", content, input_column="de", target_column="EN") == [Row("Hund", "dog")]
    assert read("a.csv", content, input_column="de", target_column="none") == [Row("Hund", None)]


def test_only_the_rows_that_the_run_needs_are_read(read):
    assert len(read("a.jsonl", '{"text": "a"}\n' * WINDOW + "not JSON")) == WINDOW


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "", "no text"),
        ("a.csv", "input,target\n", "no text"),
        ("a.csv", "de,en\nHund,dog\n", "input_column= and target_column= among: de, en"),
        ("a.csv", "input,target\na,b\nc,d,e\n", "line 3 has 3 fields"),
        ("a.csv", "input,target\na\n", "line 2 has 1 fields"),
        ("a.csv", "Title\nde;en\nHund;dog\n", "among: de, en"),
        ("a.csv", "Title\ninput,target\na,b,c\n", "line 3 has 3 fields"),
        ("a.csv", "input,Input\na,b\n", "two columns are named"),
        ("a.txt", "é\n".encode("utf-8-sig") + "é\n".encode("cp1252"), "give encoding="),
        ("a.csv", 'input,target\n"a,b\n', "not valid CSV"),
        ("a.jsonl", '{"text": "a"}\n{"text": [3]}', "line 2 has no text under 'text'"),
        ("a.csv", '"input", "target"\n"a", "b\n', "not valid CSV"),
        ("a.jsonl", '{"text": "a"}\n{', "line 2 is not valid JSON"),
        ("a.json", '[\n{"text": "a"}\n', "line 2 is not valid JSON"),
        ("a.jsonl", "[1]", "line 1 is not a JSON object"),
        ("a.txt", b"\x81\xff\x00", "Save it as UTF-8"),
        ("a.parquet", "", "not valid Parquet"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, name, content, words):
    with pytest.raises(BadInput, match=name) as error:
        read(name, content)
    assert words in str(error.value)


def test_a_10_gb_file_costs_only_the_rows_that_are_needed(tmp_path):
    """All but the first rows is a hole of zeros, which would be refused if it were read."""
    path = tmp_path / "huge.csv"
    for rows, outcome in ((WINDOW, contextlib.nullcontext()), (5, pytest.raises(BadInput, match="longer than"))):
        with path.open("w") as file:
            file.write("input,target\n" + "a long enough input,and its target\n" * 10 * rows)
            file.truncate(10 * 2**30)
        with outcome:
            assert len(read_rows(path, Settings(world_size=2)).kept) == WINDOW
    path.unlink()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt"])
def test_any_file_gives_rows_or_our_own_error(read, name):
    draw, outcomes = random.Random(name), set()
    text = '{"input": "é\\ud800", "target": "b"}\n' * 3 if name == "a.jsonl" else "Title\n" + CSV
    for _ in range(1500):
        try:
            rows = read(name, mutated(text.encode(draw.choice(["utf-8", "utf-16", "cp1252"])), draw))
            assert all(row.source.encode() for row in rows)
            outcomes.add("rows")
        except BadInput:
            outcomes.add("error")
    assert outcomes == {"rows", "error"}
