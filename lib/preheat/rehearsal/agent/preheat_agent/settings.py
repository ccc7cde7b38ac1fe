"""What the runner asks of the agent."""

import os

PASS = os.environ["PREHEAT_REHEARSAL"]
MODE = os.environ["PREHEAT_AGENT_MODE"]  # record, replay or live
STEPS = int(os.environ["PREHEAT_AGENT_STEPS"])  # 0: run to the end
STACK_SIGNAL = int(os.environ["PREHEAT_AGENT_SIGNAL"])
RANK_FOLDER = os.environ["PREHEAT_AGENT_FOLDER"]  # lasts through all passes
NODE_FOLDER = os.path.dirname(RANK_FOLDER)
PASS_FOLDER = os.path.join(RANK_FOLDER, PASS)


def open_in_pass(name: str, flags: int) -> int:
    return os.open(os.path.join(PASS_FOLDER, name), os.O_WRONLY | os.O_CREAT | flags, 0o600)
