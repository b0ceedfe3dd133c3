import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from shardbench.config.data_files import read_rows
from shardbench.schema.errors import BadInput
from shardbench.schema.settings import Settings
from support.harness import run_cli

CHATS = [
    [
        {"role": "user", "content": f"¿Cuánto es {n} + 1?"},
        {"role": "assistant", "content": f"Es {n + 1}." * (n % 5 + 1)},
    ]
    for n in range(40)
]
RECORDS = [{"prompt": chat[0]["content"], "messages": chat} for chat in CHATS]
TEMPLATE = "{% for m in messages %}{{ m.role }} says {{ m.content }} {% endfor %}"


def rows(path, **settings):
    return read_rows(path, Settings(world_size=2, **settings))


@pytest.fixture
def files(tmp_path):
    lines, names = "".join(json.dumps(record) + "\n" for record in RECORDS), {"user": "human", "assistant": "gpt"}
    shared = [{"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in chat]} for chat in CHATS]
    texts = {
        "a.jsonl": lines,
        "b.json": json.dumps(RECORDS, indent=1),
        "lines.json": lines,
        "c.json": json.dumps(shared),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "d.parquet")
    return sorted(tmp_path.iterdir())


def test_every_format_gives_the_same_conversations(files):
    assert len(files) == 9
    for path in files:
        assert [row.source for row in rows(path).kept] == CHATS, path.name
    assert "conversations from 'messages'" in str(rows(files[0]))
    assert rows(files[0], input_column="prompt").kept[0].source == "¿Cuánto es 0 + 1?"


def test_alpacas_fields_in_an_array_and_numbers_in_parquet(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": 3},
        {"instruction": "Count.", "input": None, "output": 1},
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for name in ("a.json", "a.parquet"):
        assert rows(tmp_path / name).kept == [("Add.\n\n1 2", "3"), ("Count.", "1")]


QUESTION, ANSWER = CHATS[0]


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"input": "a", "output": "b", "messages": CHATS[0]}, ("a", "b")),
        ({"input": "a", "output": "b", "conversation": ["c"]}, ("a", "b")),
        ({"text": "a", "messages": []}, ("a", None)),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, (CHATS[0], None)),
        (
            {"system": "a", "conversations": [{"from": "chatgpt", "value": "b"}]},
            ([{"role": "system", "content": "a"}, {"role": "assistant", "content": "b"}], None),
        ),
    ],
)
def test_the_columns_of_a_record_are_chosen_by_what_they_hold(tmp_path, record, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (tmp_path / "a.json").write_text(json.dumps({"version": 1, "data": [record]}, indent=1))
    assert rows(tmp_path / "a.jsonl").kept == rows(tmp_path / "a.json").kept == [row]


def test_what_is_left_out_is_named_and_times_do_no_harm(tmp_path):
    table = {"instruction": ["a"], "output": ["b"], "history": [[]], "at": pyarrow.array([1], pyarrow.timestamp("ns"))}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    read = rows(tmp_path / "a.parquet")
    assert read.kept == [("a", "b")] and "and not 'history'" in str(read)


def test_packing_reads_enough_rows_to_fill_its_samples(tmp_path):
    (tmp_path / "a.txt").write_text("12345678\n" * 20_000)
    sizes = {"seq_len": 64, "batch_size": 4, "steps": 7, "warmup_steps": 3}
    assert [len(rows(tmp_path / "a.txt", packing=on, **sizes).kept) for on in (False, True)] == [1024, 10 * 8 * 64]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", b"{}", "not valid gzip"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-12], "not valid gzip"),
        ("a.parquet", b"text", "not valid Parquet"),
        ("a.json", b'[\n{"text": "a"},\n{"text"}]', "line 3 is not valid JSON"),
        ("a.json", b'[{"text": "a"}, 1]', "item 2 is not a JSON object"),
        ("a.jsonl", b'{"messages": [{"speaker": "a"}]}', "'messages' in line 1 has a message"),
        ("a.jsonl", json.dumps(RECORDS[0]).encode() + b'\n{"messages": "hello"}', "'messages' in line 2 is not a list"),
        ("a.json", b'[\n"a",\n"b"\n]', "item 1 is not a JSON object"),
        ("a.json", b'{\n"text": "a"\n}', "one JSON object with 0 arrays"),
    ],
)
def test_a_damaged_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        rows(tmp_path / name)


def word_tokenizer(folder, template):
    """Every word is one token."""
    folder.mkdir()
    model = {"type": "WordLevel", "vocab": {"?": 0, "end": 1, "says": 2}, "unk_token": "?"}
    whole = {"version": "1.0", "added_tokens": [], "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "end", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.all
def test_every_format_gives_the_same_losses_and_packing_leaves_no_padding(real_python, files, tmp_path):
    names, tokenizer = ["a.jsonl", "b.json", "d.parquet", "a.jsonl.gz"], word_tokenizer(tmp_path / "words", TEMPLATE)
    cases = [{"data": names}, {"data": names[0], "packing": True}]
    shared = {"model": "llama-tiny", "tokenizer": str(tokenizer), "steps": 5, "warmup_steps": 0, "repeats": 1}
    (tmp_path / "config.yaml").write_text(json.dumps(shared | {"wandb.mode": "disabled", "cases": cases}))
    run = run_cli(tmp_path / "config.yaml", out=tmp_path / "run")
    *padded, packed = run.summary["cases"]
    assert len(padded) == 4 and all(case["losses"] == padded[0]["losses"] != [] for case in padded)
    words = sum(2 + len(message["content"].split()) for chat in CHATS for message in chat)  # one pass over the file
    assert padded[0]["padding_frac"] == pytest.approx(1 - words / (40 * 64), abs=1e-4) and "Padding is" in run.stdout
    assert (packed["padding_frac"], packed["tokens_per_step"]) == (0, 8 * 64)
    plain = word_tokenizer(tmp_path / "plain", None)
    assert "has no chat template" in run_cli(tmp_path / "config.yaml", f"tokenizer={plain}", out=tmp_path / "b").stderr
