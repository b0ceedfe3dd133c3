"""Random changes to the working folder, with what each returned. Some go through links and `..`."""
# pathlib would tidy the names, and these are the calls under test.
# ruff: noqa: PTH101, PTH104, PTH106, PTH109, PTH115, PTH118, PTH123, PTH208, PTH211

import os
import random
import shutil
import stat
import sys

random.seed(int(sys.argv[1]))
ROOT = os.getcwd()


def name():
    parts = random.choices(["a", "b", "c", "link", "out"], k=random.choice([1, 1, 2, 2, 3]))
    return os.path.join(*parts, *random.choice([[]] * 9 + [["..", "a"]]))


def write(path, mode):
    with open(path, mode) as file:
        return file.write(random.randbytes(3))


def describe(path):
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path).replace(ROOT, "")
    if stat.S_ISDIR(status.st_mode):
        return oct(status.st_mode), sorted((e.name, e.is_symlink(), describe(e.path)) for e in os.scandir(path))
    with open(path, "rb") as file:
        return oct(status.st_mode), status.st_size, file.read(30)


def inside(path, change):
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return change(folder)
    finally:
        os.close(folder)


def visit(path):
    os.chdir(path)
    try:
        return os.getcwd().replace(ROOT, ""), sorted(os.listdir()), write("c", "ab")
    finally:
        os.chdir(ROOT)


def rename(old, new):
    if "out" not in (old, new):  # the writable folder itself stays
        os.rename(old, new)


CHANGES = [
    lambda path: write(path, random.choice(["wb", "ab", "xb", "r+b"])),
    lambda path: os.truncate(path, 2),
    lambda path: rename(path, name()),
    lambda path: rename(name(), path),
    lambda path: os.symlink(os.path.join(ROOT, random.choice("abc")), path),
    lambda path: os.chmod(path, random.choice([0o700, 0o750])),
    lambda path: inside(path, lambda folder: os.mkdir("b", dir_fd=folder)),
    lambda path: inside(path, lambda folder: os.unlink("a", dir_fd=folder)),
    lambda path: path == "out" or os.rmdir(path),
    lambda path: path == "out" or random.random() > 0.3 or shutil.rmtree(path),
    lambda path: os.access(path, os.R_OK),
    os.mkdir,
    os.unlink,
    describe,
    visit,
]
for turn in range(400):
    change, path = random.randrange(len(CHANGES)), name()
    try:
        print(turn, change, path, CHANGES[change](path))
    except OSError:  # where two errors apply, the kernel and the overlay may name different ones
        print(turn, change, path, "failed")
print(describe("."))
