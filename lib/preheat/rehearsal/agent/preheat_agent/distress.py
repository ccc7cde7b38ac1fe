"""Lets the runner see why the job crashed, or where it is stuck."""

import faulthandler
import os
import sys
from types import TracebackType

from preheat_agent import events, settings

_TRACEBACK_LINES = 16
_MESSAGE_LENGTH = 400


def _answer_stack_requests() -> None:
    # faulthandler needs neither the GIL nor a running interpreter, so it answers from inside any call.
    faulthandler.register(settings.STACK_SIGNAL, file=settings.open_in_pass(f"stack.{os.getpid()}", os.O_TRUNC))


def install() -> None:
    if sys.stderr is not None:
        faulthandler.enable()
    _answer_stack_requests()
    os.register_at_fork(after_in_child=_answer_stack_requests)
    print_exception = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print_exception(kind, error, trace)
        # Another process of the job may fail without harm. If it does harm, the job's exit status tells.
        if events.is_trainer():
            _report(error)

    sys.excepthook = excepthook


def _report(error: BaseException) -> None:
    import traceback

    lines = "".join(traceback.format_exception(type(error), error, error.__traceback__)).strip().splitlines()
    first_line = str(error).strip().partition("\n")[0]
    message = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    tail = "\n".join(line[:_MESSAGE_LENGTH] for line in lines[-_TRACEBACK_LINES:])
    events.emit("error", message=message[:_MESSAGE_LENGTH], traceback=tail)
