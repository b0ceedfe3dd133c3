"""Jobs that come before any trial: checking a case's model and data, and compiling its kernels."""

from dataclasses import replace
from pathlib import Path

from shardbench.schema.errors import BadInput, Unsupported
from shardbench.schema.json_files import write_json
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker.loop.data.samples import make_samples
from shardbench.worker.loop.engines import engine_class
from shardbench.worker.loop.models.blueprint import Blueprint
from shardbench.worker.loop.tasks import task_for


def compile_kernels(folder: Path) -> None:
    """Compile the engine's kernels ahead, so that no trial's `timeout_s` pays for it. A failure is cached too."""
    settings = Spec.read(TrialFiles(folder).spec).settings
    engine_class(settings.engine).load_kernels(settings.offload != "none")


def model_facts(spec: Spec) -> ModelFacts:
    """Describe the model. The data is tokenised too, so that a fault in it shows before any launch."""
    model = Blueprint(spec)
    facts = model.facts()
    settings = spec.settings.with_lengths(facts)
    make_samples(replace(spec, settings=settings), task_for(settings, model.config))
    return facts


def describe(folder: Path) -> None:
    files = TrialFiles(folder)
    try:
        facts = model_facts(Spec.read(files.spec))
    except BadInput as error:
        write_json(files.outcome, {"bad_input": str(error)})
    except (Unsupported, MemoryError) as error:
        write_json(files.outcome, {"unsupported": str(error)})
    else:
        write_json(files.outcome, {"facts": facts})
