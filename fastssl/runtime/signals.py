"""Signals that request a graceful stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has neither this nor SIGUSR1
STOP_SIGNALS = tuple(filter(None, (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGUSR1", None), SIGHUP)))
PARENT_POLL_SECONDS = 0.2


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals to handle: none outside the main thread, and not SIGHUP under nohup."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [signum for signum in STOP_SIGNALS if signum != SIGHUP or signal.getsignal(signum) != signal.SIG_IGN]


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each stop signal, and restore the previous handlers on exit."""
    previous = {signum: signal.signal(signum, lambda signum, _: handler(signum)) for signum in get_stop_signals()}
    try:
        yield
    finally:
        for signum, previous_handler in previous.items():
            signal.signal(signum, previous_handler)


@cache
def stop_on_launcher_exit() -> None:
    """Send SIGTERM to this process when its launcher (torchrun or `--devices`) exits, even if by SIGKILL."""
    if "TORCHELASTIC_USE_AGENT_STORE" not in os.environ:
        return
    launcher_pid = os.getppid()

    def poll_parent() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=poll_parent, daemon=True).start()
