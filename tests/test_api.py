import pytest
import wandb

import shardbench


def test_a_run_gives_rows_for_a_data_frame(fake_python, tmp_path, capsys):
    data = tmp_path / 'a, "b".txt'
    data.write_text("some text")
    settings = {"env": fake_python, "model": "gpt2-tiny", "batch_size": [2, 4], "data": data, "wandb.mode": "disabled"}
    run = shardbench.run("cfg/benchmark.yaml", settings | {"steps": 2, "repeats": 2}, tmp_path / "run", quiet=True)
    assert capsys.readouterr() == ("", "")
    rows = shardbench.load(tmp_path / "run").rows()
    assert rows == run.rows()
    assert [(row["batch_size"], row["engine"]) for row in rows] == [(n, e) for n in (2, 4) for e in ("fsdp", "gemini")]
    assert all(row["tokens_per_s"] > 0 and row["data"] == str(data) for row in rows)
    assert len(run.steps()) == 4 * 2 * (3 + 2 + 1)
    assert not any(isinstance(value, dict | list) for row in rows + run.steps() for value in row.values())


def test_bad_input_raises_our_own_error(tmp_path):
    with pytest.raises(shardbench.BadInput, match="Did you mean 'steps'"):
        shardbench.run(settings={"stpes": 1})
    with pytest.raises(shardbench.BadInput, match="not a run folder"):
        shardbench.load(tmp_path)
    with pytest.raises(shardbench.BadInput, match="not a command, a config file"):
        shardbench.run("lr=1/typo.conf")


def test_the_callers_own_wandb_run_lives_on(fake_python, tmp_path):
    settings = {"env": fake_python, "model": "gpt2-tiny", "engine": "fsdp", "repeats": 1, "fsdp": {"no_sync": True}}
    with wandb.init(dir=tmp_path, mode="offline") as mine:
        run = shardbench.run(None, settings, tmp_path / "run", quiet=True)
        mine.log({"a": 1})
    assert run.rows()[0]["fsdp.no_sync"] is True
