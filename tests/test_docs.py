import re
import runpy

import pytest

from shardbench.analysis import series
from shardbench.config.keys import KEYS
from shardbench.config.old_names import OLD_NAMES
from shardbench.store.folder import RunFolder
from support.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_tables_of_settings_are_current_and_complete():
    rendered = runpy.run_path(str(ROOT / "scripts" / "settings_doc.py"))["rendered"]
    assert all(rendered(path) == path.read_text() for path in PAGES), "run scripts/settings_doc.py"
    everything = "".join(path.read_text() for path in PAGES)
    shared = {"cai-zero2": "cai-zero1", "torch-zero": "ddp"}  # the same options, under another name
    keys = [shared.get(section, section) + dot + name for section, dot, name in (key.rpartition(".") for key in KEYS)]
    assert [key for key in [*keys, *OLD_NAMES] if f"`{key}`" not in everything] == []


def test_every_logged_metric_and_summary_field_is_documented(default_run):
    rows = [row for trial in RunFolder(default_run.folder).finished_trials() for row in series.rows(trial)]
    names = {re.sub(r"/(data|forward|backward|optimizer)_(s|peak)", r"/PHASE_\2", n) for row in rows for n in row}
    sources = "".join(path.read_text() for path in (ROOT / "bench/shardbench/analysis").glob("*findings.py"))
    codes = re.findall(r'yield \(?\s*"(\w+)",', sources)
    assert len(codes) > 10
    assert [code for code in codes if f"`{code}`" not in page("verdict.md")] == []
    names -= {"train/PHASE_step_applied"}
    assert [name for name in names if not name.startswith("rank") and f"`{name}`" not in page("metrics.md")] == []
    case = default_run.summary["cases"][0]
    fields = {*case, *default_run.summary["comparisons"][0]}
    fields |= {key for case in default_run.summary["cases"] for key in case["effective"]}
    assert [field for field in fields if f"`{field}`" not in page("results.md")] == []


def test_every_patch_is_documented():
    sources = "".join(path.read_text() for path in (ROOT / "bench").rglob("*.py"))
    patches = re.findall(r"@patch\ndef (\w+)", sources)
    assert patches
    assert [name for name in patches if f"`{name}`" not in page("method.md")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
