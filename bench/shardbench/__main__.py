import gc
import sys

if sys.argv[1:2] == ["selfcheck"]:  # which must start where the command line's libraries are not installed
    from shardbench.app.selfcheck import main as selfcheck

    sys.exit(selfcheck(sys.argv[2:]))

gc.set_threshold(50_000)  # at the usual 700, the collector would go through the imports again and again

from shardbench.cli import main  # noqa: E402

main()
