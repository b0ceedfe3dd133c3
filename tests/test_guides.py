"""The commands of docs/guides, as they are written there."""

import re
import runpy

import pytest

from support.harness import ROOT

guides = runpy.run_path(str(ROOT / "scripts" / "guides.py"))


def first_sentence(output):
    """Without its figures, which a change to the cost model may move."""
    return re.sub(r"\d[\d,.]*\d|\d", "0", re.split(r"\. |─", " ".join(output.split()))[0])


@pytest.mark.all
@pytest.mark.parametrize("guide", guides["GUIDES"], ids=lambda path: path.stem)
def test_a_guides_commands_give_the_answers_that_it_shows(real_python, tmp_path, guide):
    examples = list(guides["EXAMPLE"].finditer(guide.read_text()))
    assert examples
    for example in examples:
        assert first_sentence(guides["output_of"](example["command"], tmp_path)) == first_sentence(example["output"])
