import os

import psutil

from shardbench.launch.saves import _files_being_saved


def test_logs_and_our_own_files_are_not_waited_for(tmp_path):
    (ours := tmp_path / "scratch").mkdir()
    names = {
        "ckpt.pt": "wb",
        "metrics.bin": "ab",
        "train.log": "w",
        "events.out.tfevents.1": "wb",
        "scratch/at.0": "w+b",
    }
    files = [(tmp_path / name).open(mode) for name, mode in names.items()]
    saved = _files_being_saved([psutil.Process(os.getpid())], [ours])
    assert [name for name in saved if name.startswith(str(tmp_path))] == [files[0].name]
