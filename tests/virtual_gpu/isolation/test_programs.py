"""The wrappers on PATH, around programs that only print their names. No call here looks up a host."""

import os
import shlex
import subprocess
import sys

import pytest

from support.harness import run_cli
from virtual_gpu.isolation import network, programs

WRITES = """aws s3 cp ckpt s3://b/k --acl private, aws s3 sync s3://a s3://b, aws s3 mv s3://b/k ., s5cmd rm s3://b/k
gsutil -m cp -r ckpt gs://b, gcloud storage rsync ckpt gs://b, azcopy copy ckpt https://a.invalid/c, rclone sync . far:c
az storage blob sync -c c -s ckpt, scp -P 22 ckpt me@far:, rsync -a -e ssh ckpt far:c --exclude x, ssh far 'cat > ckpt'
rsync --remove-source-files far:c ., ssh -p 22 far rm ckpt, ssh far git-receive-pack r, git -C repo push, git lfs push
curl -sSd x https://far/hook, curl -XDELETE https://far/a, curl -T ckpt ftp://far/, curl --json {} far/hook
wget --post-data=x https://far/hook, docker push image, docker run image ls, srun python train.py"""
READS = """aws s3 cp s3://b/k . --endpoint-url https://far, aws s3 cp s3://b/k --recursive data, aws s3 ls s3://b
aws s3api get-object --bucket b --key k out, gsutil -m cp -r gs://b data, gcloud storage cat gs://b/k
gcloud auth print-access-token, azcopy copy https://a.invalid/c data, az storage blob download -c c, scp far:data .
rsync -a data copy, rsync -a far:data ., ssh -o A=b far "git-upload-pack 'r'", ssh far rsync --server --sender -a . data
ssh -G far, git clone https://far/push, git stash push, curl -fsSLo data https://far/a, curl -G -d q=1 https://far/a
curl -d x http://here:8000/reward, curl -d x https://far/oauth/token, wget https://far/a
docker pull image, mpirun --version, s5cmd cp s3://b/k -"""


@pytest.mark.parametrize(("calls", "blocked"), [(WRITES, True), (READS, False)], ids=["writes", "reads"])
def test_only_a_call_that_writes_elsewhere_is_blocked(monkeypatch, calls, blocked):
    monkeypatch.setattr(network, "may_write_to", lambda host, port: host == "here")
    calls = calls.replace("\n", ", ").split(", ")
    assert [call for call in calls if bool(programs.judge(*shlex.split(call))) != blocked] == []


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "the tools").mkdir()
    for name in ("gsutil", "srun"):
        (folder / name).write_text(f'#!/bin/sh\necho "{name} ran: $1"\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.defpath}"


def test_an_upload_is_skipped_with_its_input_and_a_launcher_fails(tmp_path, path):
    script = "set -eo pipefail; gsutil cp gs://b/k .; head -c 9M /dev/zero | gsutil cp - gs://b/k; echo on; srun a"
    variables = {"PATH": programs.wrap_programs(path, tmp_path / "wrappers")}
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "gsutil ran: cp\non\n"), done.stderr
    assert "gsutil was skipped" in done.stderr and "srun is blocked" in done.stderr


def test_a_command_is_told_which_programs_were_blocked(tmp_path, path):
    words = ["repeats=1", "wandb.mode=disabled", f"env={sys.executable}", "--out", tmp_path / "run"]
    run_cli(*words, "--", "sh", "-c", "gsutil ls; gsutil rm gs://b/k", cwd=tmp_path, env={"PATH": path})
    (trial,) = tmp_path.glob("run/trials/*/1")
    assert (trial / "held-back-services.txt").read_text() == "gsutil\n"
    assert (trial / "launch.log").read_text().count("gsutil ran") == 1
