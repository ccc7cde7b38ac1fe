"""Python imports this at start-up, since the runner or env.sh puts its folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Runs the module of this name that the job would have had without this one."""
    here = os.path.dirname(__file__)
    # A watched job's PYTHONPATH can have the agent of another installation too.
    folders = [folder for folder in sys.path if folder != here and not os.path.isdir(f"{folder}/preheat_agent")]
    spec = importlib.machinery.PathFinder.find_spec(__name__, folders)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    if "PREHEAT_AGENT_FOLDER" in os.environ or "PREHEAT_WATCH_FOLDER" in os.environ:
        import preheat_agent

        preheat_agent.start()
finally:
    _run_hidden_sitecustomize()
