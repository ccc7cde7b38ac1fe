"""Python imports this at start-up, since the runner puts its folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Runs the module of this name that the job would have had without this one."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    if "PREHEAT_AGENT_FOLDER" in os.environ:
        import preheat_agent

        preheat_agent.start()
finally:
    _run_hidden_sitecustomize()
