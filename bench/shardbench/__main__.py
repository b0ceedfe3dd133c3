import gc
import importlib
import sys

if sys.argv[1:2] in (["selfcheck"], ["calibrate"]):  # which must start where the command line's libraries are missing
    sys.exit(importlib.import_module(f"shardbench.accuracy.{sys.argv[1]}").main(sys.argv[2:]))

gc.set_threshold(50_000)  # at the usual 700, the collector would go through the imports again and again

from shardbench.cli import main  # noqa: E402

main()
