from dataclasses import replace

import pytest

from shardbench.accuracy.row_settings import Cells, settings_of
from shardbench.accuracy.sources import Source
from shardbench.accuracy.study_2023 import study_runs
from shardbench.config import cards, resolve
from shardbench.schema.errors import BadInput
from shardbench.schema.facts import Machine

LAPTOP = Machine("CPU", 4, 2**33, [])


@pytest.fixture
def own_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDBENCH_CARDS", str(tmp_path / "cards.yaml"))
    cards.all_cards.cache_clear()
    yield (tmp_path / "cards.yaml").write_text
    cards.all_cards.cache_clear()


def test_a_user_adds_a_card_by_what_differs(own_cards, load):
    own_cards("A10:\n  like: l40s\n  title: A10\n  matches: A10$\n  memory_mib: 23028\n  memory_gb_s: 6e2")
    card = cards.card_of(load("device: virtual:a10")[0].device)
    assert (card.memory_mib, card.memory_gb_s, card.link_gb_s) == (23028, 600, 32)
    assert cards.device_like("NVIDIA A10") == "virtual:a10"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: {like: l40s, memory_mb: 1}", "Did you mean 'memory_mib'?"),
        ("a: {like: l40}", "Did you mean 'l40s'?"),
        ("a: {title: A}", "tensor_tflops: Field required"),
        ("a: {like: l40s, link_gb_s: 0}", "link_gb_s must be from 1"),
        ("a: {like: l40s, tensor_efficiency: 80}", "from 0.01 to 1"),
        ("a: {like: l40s, architecture: 8.0}", "from 50"),
        ("a: {like: l40s, matches: '('}", "not a regular expression"),
        ("[a]", "must give each GPU model a name"),
    ],
)
def test_a_bad_card_is_named_with_its_fault(own_cards, text, words):
    own_cards(text)
    with pytest.raises(BadInput, match=r"cards\.yaml") as error:
        cards.all_cards()
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("name", "device"),
    [("NVIDIA A100-SXM4-40GB", "virtual:a100-40gb"), ("NVIDIA H200", "virtual:h200"), ("NVIDIA A100 80GB PCIe", None)],
)
def test_a_real_card_finds_its_virtual_one(name, device):
    assert cards.device_like(name) == device


def test_a_card_is_changed_under_its_name_and_a_copy_does_not_pass_for_it(own_cards):
    own_cards("a100-80gb: {memory_mib: 81000}\nmine: {like: A100-80GB}")
    assert (cards.card_of("virtual:mine").title, cards.card_of("virtual:mine").memory_mib) == ("mine", 81000)
    assert cards.device_like("NVIDIA A100-SXM4-80GB") == "virtual:a100-80gb"


@pytest.mark.parametrize(
    ("changes", "has_nvlink"),
    [("memory_gb_s: 1935", True), ("link_gb_s: 32", False), ("link_gb_s: 56, has_nvlink: true", True)],
)
def test_a_cards_own_link_has_the_kind_that_its_rate_suggests_unless_it_is_told(own_cards, changes, has_nvlink):
    own_cards(f"mine: {{like: a100-80gb, {changes}}}")
    assert cards.card_of("virtual:mine").has_nvlink is has_nvlink


def test_a_mistyped_card_is_named(load):
    with pytest.raises(BadInput, match="Did you mean 'virtual:a100-80gb'"):
        load("device: virtual:a100-80g")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("device: virtual:a100-80gb", ("gpt2-xl", 2, 1, "bf16")),
        ("{device: 'virtual:v100-32gb', world_size: 512}", ("gpt2-xl", 512, 64, "fp16")),
    ],
)
def test_a_virtual_case_is_resolved_for_its_card_and_launched_once(load, text, expected):
    (case,) = resolve.for_machine(load(text, "activation_checkpointing=true"), LAPTOP)
    settings = case.settings
    assert (settings.model, settings.world_size, settings.nodes, settings.precision) == expected
    assert (settings.repeats, case.refusal) == (1, None)


def test_more_ranks_than_a_node_has_gpus_are_refused_with_the_fix(load):
    (case,) = resolve.for_machine(load("{device: 'virtual:h100-80gb', world_size: 64, nodes: 1}"), LAPTOP)
    assert "a node of virtual:h100-80gb has 8: use more nodes" in case.refusal


@pytest.mark.parametrize("work", ["model=gpt2", "command=python train.py"])
def test_a_virtual_case_takes_the_exported_alloc_conf_unless_it_has_its_own(load, work):
    asked = load("device: virtual:l4\nalloc_conf: [auto, default]", work)
    cases = resolve.for_machine(asked, replace(LAPTOP, alloc_conf="max_split_size_mb:64"))
    assert [case.settings.alloc_conf for case in cases] == ["max_split_size_mb:64", "default"]


def test_real_runs_are_predicted_with_their_own_alloc_conf_whatever_is_exported(tmp_path):
    row = Cells(model="gpt2", card="l4", gpus="2", engine="fsdp", batch_per_gpu="2", seq_len="64")
    asked = [settings_of(row, tmp_path, Source()), *(run.settings for run in study_runs([]))]
    exported = replace(LAPTOP, alloc_conf="max_split_size_mb:64")
    assert resolve.for_machine(asked, exported) == resolve.for_machine(asked, LAPTOP)
