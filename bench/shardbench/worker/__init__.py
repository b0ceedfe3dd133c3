"""The only code that imports torch. This package runs in a case's environment, not in the controller's."""

import virtual_gpu

virtual_gpu.tool_packages.add("shardbench")
