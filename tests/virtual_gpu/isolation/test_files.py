"""A command sees its own changes, and the real files stay as they were."""

import contextlib
import ctypes
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.harness import ROOT, snapshot
from virtual_gpu.isolation.files import EVERYWHERE, Overlay
from virtual_gpu.isolation.reads import parse_reads
from virtual_gpu.isolation.scratch import SHARED_MEMORY, scratch_folder

SCRIPTS = Path(__file__).with_name("scripts")
LARGE = 2**21  # above the size at which a moved file is no longer copied
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the overlay is for Linux")


def state_of(folder):
    """A change of any kind moves the time of a file or of its folder."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_mode, path.lstat().st_size) for path in paths}


def disk_bytes(folder):
    return sum(512 * path.lstat().st_blocks for path in folder.rglob("*"))


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


class Guarded:
    def __init__(self, folder, cache, closing):
        self.work, self.home, self.out, self.cache = folder / "my work", folder / "home", folder / "out", cache
        self.work.mkdir()
        self.home.mkdir()
        self.closing, self.shared = closing, folder / "shared"

    def run(self, *command, code=0, **given):
        variables = {"PATH": os.defpath, "HOME": str(self.home), **given}
        self.overlay = self.closing.enter_context(Overlay(variables, self.cache, [self.out, self.cache], self.shared))
        self.upper, variables = self.overlay.folder, variables | self.overlay.variables
        before = self.real_files()
        done = subprocess.run(command, env=variables, cwd=self.work, capture_output=True, text=True, timeout=120)
        assert self.real_files() == before
        assert done.returncode == code, done.stderr
        return done.stdout if code == 0 else done.stderr

    def real_files(self):
        return {path: state for path, state in state_of(self.work).items() if not path.is_relative_to(self.out)}

    def shell(self, script, **options):
        return self.run("bash", "-ec", script, **options)

    def held_back(self):
        return [os.path.relpath(path, self.work) for path in self.overlay.held_back()]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("a cache") / "with a space"


@pytest.fixture
def guarded(tmp_path, cache, monkeypatch):
    (temporary := tmp_path / f"upper {'of a name too long for a socket ' * 2}").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with contextlib.ExitStack() as closing:
        yield Guarded(tmp_path, cache, closing)


SHELL = """
echo new > ckpt/a; echo more >> ckpt/b; cat ckpt/a ckpt/b
mkdir -p runs/1/logs; echo loss | tee runs/1/logs/train.log ckpt/c /dev/stdout
cp -a ckpt runs/1/copy; mv ckpt/step-1 ckpt/best; ln -sfn best ckpt/latest; cat ckpt/latest/deep/w
ln ckpt/b hard; echo linked >> hard; cat ckpt/b
chmod 600 ckpt/d; touch -d 2001-01-01 ckpt/d; stat -c '%a %Y' ckpt/d; sed -i s/d/e/ ckpt/d; cat ckpt/d
rm -rf ckpt/step-2; mkdir ckpt/step-2; ls -A ckpt/step-2; rmdir ckpt/best 2>/dev/null || echo full
(cd runs/1/logs; basename "$(/bin/pwd -P)"; cat ../../../ckpt/a; echo up > ../../../ckpt/up)
printf '#!/bin/sh\\necho ckpt/*\\n' > made.sh; chmod +x made.sh; ./made.sh
tar cf all.tar ckpt; rm -r ckpt; tar xf all.tar; rm "$(mktemp -p .)"
find . -printf '%p %y %m\\n' | sort
"""


def test_a_shell_script_sees_what_it_would_without_the_overlay(guarded, tmp_path):
    names = ["a", "b", "c", "d", "step-1/deep/w", "step-2/w"]
    make(guarded.work, {f"ckpt/{name}": f"old {name}\n".encode() for name in names})
    control = shutil.copytree(guarded.work, tmp_path / "control")
    variables = {"PATH": os.defpath}
    assert guarded.shell(SHELL) == subprocess.check_output(
        ["bash", "-ec", SHELL], cwd=control, env=variables, text=True
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_end_as_they_do_without_the_overlay(guarded, tmp_path, seed):
    guarded.out = guarded.work / "out"
    make(
        guarded.work,
        {"a/a": b"1", "a/b/a": b"2" * LARGE, "a/b/c/a": b"3", "b/c": b"4" * LARGE, "c": b"5", "out/a": b"6"},
    )
    control = shutil.copytree(guarded.work, tmp_path / "control")
    for folder in (guarded.work, control):
        (folder / "link").symlink_to(folder / "a" / "b")
        (folder / "out" / "link").symlink_to(folder / "b")
    command = [sys.executable, "-S", SCRIPTS / "random_changes.py", str(seed)]
    expected = subprocess.check_output(command, cwd=control, text=True)
    assert expected.count("failed") < 370
    assert guarded.run(*command).splitlines() == expected.splitlines()


@pytest.mark.all
def test_checkpoints_of_every_format_are_held_back_and_their_zeros_take_no_disk(guarded, real_python):
    names = ["array.npy", "model.pt", "model.safetensors", "sharded/.metadata", "sharded/__0_0.distcp"]
    make(guarded.work, {f"ckpt/{name}": b"real" for name in [*names, "step-1/model.pt"]})
    with sqlite3.connect(guarded.work / "ckpt" / "runs.db") as database:
        database.executescript("create table losses (loss); insert into losses values (1)")
    guarded.run(real_python, SCRIPTS / "save_checkpoints.py")
    assert guarded.held_back() == sorted(f"ckpt/{name}" for name in [*names, "runs.db", "step-1"])
    assert disk_bytes(guarded.upper) < 2**21  # of four times 2**26


def test_a_large_file_is_not_copied_to_be_replaced_moved_or_deleted(guarded):
    make(guarded.work, dict.fromkeys(("replaced", "cut", "deleted", "old/moved"), b"1" * LARGE))
    cut = f"{sys.executable} -c 'import os; os.truncate(\"cut\", 2)'"
    script = f"exec 3> replaced; {cut}; rm deleted; mv old new; ln new/moved linked; stat -c %s cut new/moved linked"
    assert guarded.shell(script).split() == ["2", str(LARGE), str(LARGE)]
    assert disk_bytes(guarded.upper) < LARGE / 8


def test_copies_of_zeros_stay_sparse_and_zeros_replace_what_was_there(guarded):
    make(guarded.work, {"ones": b"1" * 2**16})
    copy = f'{sys.executable} -c \'import shutil; shutil.copyfile("a", "c")\''
    script = f"head -c 8M /dev/zero > a; cat a >> b; {copy}; cp a d; cmp a b; cmp a c; cmp a d; wc -c < b"
    script += "; dd if=a of=ones bs=32K count=1 conv=notrunc; tr -d '\\0' < ones | wc -c"
    assert guarded.shell(script).split() == [str(2**23), str(2**15)]
    assert disk_bytes(guarded.upper) < 2**20


def test_a_writable_folder_is_real_but_no_way_out_of_it_is(guarded):
    make(guarded.work, {"model": b"real", "moved": b"1" * LARGE})
    guarded.out.mkdir()
    (guarded.out / "link").symlink_to(guarded.work)
    guarded.shell(
        "cd ../out; echo 1 > record; echo 2 > link/model; echo 3 > '../my work/new'; mv link/moved .\n"
        "exec 3< link/model; echo 4 > /dev/fd/3; echo 5 > /proc/self/cwd/link/other; [ $(cat link/model) = 4 ]"
    )
    assert ((guarded.out / "record").read_text(), (guarded.out / "moved").read_bytes()) == ("1\n", b"1" * LARGE)
    assert guarded.held_back() == ["model", "moved", "new", "other"]


def test_a_script_that_sets_or_clears_the_variables_is_still_held_back(guarded):
    child = "import os; os.environ.clear(); os.system('echo > c')"
    guarded.shell(
        f'export LD_PRELOAD=libm.so.6 LD_LIBRARY_PATH=/none; touch a; env -i touch b; {sys.executable} -c "{child}"'
    )
    assert guarded.held_back() == ["a", "b", "c"]


def test_the_given_libraries_stay_preloaded(tmp_path, cache):
    given = {"HOME": str(tmp_path), "LD_PRELOAD": "libm.so.6", "LD_LIBRARY_PATH": "/a b"}
    with Overlay(given, cache, []) as overlay:
        added = overlay.variables
        assert (added["LD_PRELOAD"].split(":")[0], added["LD_LIBRARY_PATH"].split(":")[0]) == ("libm.so.6", "/a b")
        assert overlay.held_back() == []


def test_a_library_that_the_command_compiles_can_be_loaded(guarded):
    load = "import ctypes; print(ctypes.CDLL('built/one.so').one())"
    build = "mkdir built; echo 'int one() { return 1; }' | cc -shared -x c - -o built/one.so"
    assert guarded.shell(f'{build}; {sys.executable} -c "{load}"') == "1\n"


DOWNLOAD = """import os, sys
from virtual_gpu.isolation.downloads import _downloading
with _downloading():
    open(os.environ["HF_HOME"] + "/hub/fetched", "w").write("1")
open(os.environ["HF_HOME"] + "/hub/my-finetune", "w").write("garbage")
open(os.path.expanduser("~/.cache/torch/hub/mine.pt"), "w").write("garbage")
"""


def test_only_a_download_reaches_the_download_caches(guarded):
    make(guarded.home, {"hf/hub/my-finetune": b"real"})
    guarded.run(sys.executable, "-c", DOWNLOAD, HF_HOME=str(guarded.home / "hf"), PYTHONPATH=str(ROOT / "bench"))
    assert snapshot(guarded.home) == {"hf/hub/fetched": b"1", "hf/hub/my-finetune": b"real"}
    assert guarded.held_back() == ["../home/.cache/torch/hub/mine.pt", "../home/hf/hub/my-finetune"]


def test_a_users_data_sets_last_for_one_run_and_their_bytecode_for_one_launch(guarded):
    make(guarded.work, {"helper.py": b"", "site-packages/library.py": b""})
    home = {"HF_HOME": str(guarded.home / "hf"), "PYTHONPATH": "site-packages"}
    guarded.shell(
        f"mkdir -p $HF_HOME/datasets; echo 4 > $HF_HOME/datasets/a; {sys.executable} -c 'import helper, library'",
        **home,
    )
    assert (snapshot(guarded.home), guarded.held_back()) == ({}, [])
    look = "cat $HF_HOME/datasets/a || true; ls __pycache__ || true; ls site-packages/__pycache__"
    library = f"library.{sys.implementation.cache_tag}.pyc"
    assert guarded.shell(look, **home).split() == ["4", library]
    guarded.shared = guarded.shared.with_name("of the next run")
    assert guarded.shell(look, **home).split() == [library]


SHARING = """import sys
from multiprocessing import Pool, shared_memory
block = shared_memory.SharedMemory(create=True, size=4)
block.buf[:] = b"1234"
with Pool(1) as pool:
    print(pool.apply(len, [open(f"/dev/shm/{block.name}").read()]), block.name)
"""


def test_files_in_shared_memory_are_spared_and_processes_still_share_it(guarded):
    with scratch_folder(SHARED_MEMORY) as theirs:
        make(theirs, {"ckpt": b"real"})
        (guarded.work / "link").symlink_to(theirs)
        assert guarded.shell("echo garbage > link/ckpt; cat link/ckpt; stat -f -c %T link/ckpt") == "garbage\ntmpfs\n"
        assert (snapshot(theirs), guarded.overlay.held_back()) == ({"ckpt": b"real"}, [str(theirs / "ckpt")])
    length, name = guarded.run(sys.executable, "-c", SHARING).split()
    assert (length, (SHARED_MEMORY / name).exists()) == ("4", False)


def test_what_is_read_is_logged_even_where_nothing_is_redirected(guarded):
    make(guarded.work, {"config": b"12", "data/rows": b"", "unread": b""})
    with Overlay({}, guarded.cache, EVERYWHERE) as overlay:
        script = "cat config; ls data; test -e resume; echo saved > ckpt"
        subprocess.run(["/bin/sh", "-c", script], env=overlay.variables, cwd=guarded.work, check=True)
        reads = parse_reads(overlay.read_log)
    config = guarded.work / "config"
    assert {p: s for p, s in reads.files.items() if p.parent == guarded.work} == {
        config: (2, config.stat().st_mtime_ns)
    }
    assert (reads.listed, guarded.work / "resume" in reads.missing) == ({guarded.work / "data"}, True)
    assert (guarded.work / "ckpt").read_text() == "saved\n"


def test_a_download_cache_that_holds_the_working_folder_is_held_back(guarded, monkeypatch):
    monkeypatch.chdir(guarded.work)
    guarded.shell("touch model", HF_HUB_CACHE=".")
    assert guarded.held_back() == ["model"]


def test_deleting_the_folder_that_holds_the_overlay_deletes_nothing_else(guarded):
    make(guarded.work, {"model": b"real"})
    guarded.shell("touch ../out/record new; rm -rf ../upper* || true; cat model new ../out/record")


def test_a_raw_system_call_fails_and_changes_nothing(guarded):
    if ctypes.CDLL(None).syscall(444, None, 0, 1) < 2:
        pytest.skip("this kernel has no Landlock")
    make(guarded.work, {"model": b"real"})
    calls = "call(2, b'model', 0o1001), call(87, b'model'), call(83, b'new', 0o777)"  # open, unlink, mkdir
    assert (
        guarded.run(sys.executable, "-c", f"import ctypes; call = ctypes.CDLL(None).syscall; print({calls})")
        == "-1 -1 -1\n"
    )


def test_a_program_does_not_start_once_its_overlay_is_gone(guarded):
    with Overlay({"HOME": str(guarded.home)}, guarded.cache, []) as overlay:
        variables = overlay.variables
    done = subprocess.run(["/bin/touch", "new"], env=variables, cwd=guarded.work, capture_output=True, text=True)
    assert (done.returncode, "cannot be held back" in done.stderr, [*guarded.work.iterdir()]) == (126, True, [])
