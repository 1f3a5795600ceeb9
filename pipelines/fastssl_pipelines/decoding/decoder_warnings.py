"""Captures the warnings of decoding libraries, so that they can be logged with the file name."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LOGGERS = ("tifffile", "imagecodecs")
MODULES = r"(PIL|pydicom|tifffile|imagecodecs|pillow_heif|fastssl_pipelines\.decoding)\b"
IGNORED_MESSAGE = "Interlace handling should be turned on"  # libpng logs this, then decodes correctly
PADDING_MESSAGE = "samples) padded"


class _WarningState(threading.local):
    messages: list[str] | None = None
    rejects_padding: bool = False


_state = _WarningState()


def capture_warning(message: object) -> bool:
    """Append `message` to this thread's warning buffer. Return False if the thread has none."""
    if _state.messages is None:
        return False
    if IGNORED_MESSAGE not in (text := " ".join(str(message).split())):
        _state.messages.append(text)
    return True


def set_warning_buffer(messages: list[str] | None) -> None:
    _state.messages = messages


@contextmanager
def reject_padding() -> Iterator[None]:
    """Raise ValueError in this thread where tifffile would zero-pad a corrupt strip or tile and only log it."""
    _state.rejects_padding = True
    try:
        yield
    finally:
        _state.rejects_padding = False


def _filter_log_record(record: logging.LogRecord) -> bool:
    if _state.rejects_padding and record.getMessage().endswith(PADDING_MESSAGE):
        raise ValueError("some of its pixels are missing")
    return record.levelno < logging.WARNING or not capture_warning(record.getMessage())


for _name in LOGGERS:
    logging.getLogger(_name).addFilter(_filter_log_record)


@contextmanager
def redirect_warnings() -> Iterator[None]:
    """Pass Python warnings to `capture_warning`. This is process-wide; threads without a buffer warn as usual."""
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def handle_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
            if not issubclass(category, UserWarning | RuntimeWarning) or not capture_warning(message):
                show_warning(message, category, *location)

        warnings.showwarning = handle_warning  # type: ignore[assignment]
        warnings.filterwarnings("always", category=UserWarning, module=MODULES)
        yield


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Discard warnings while a file is inspected, since they are reported when it is decoded."""
    with redirect_warnings():
        set_warning_buffer([])
        try:
            yield
        finally:
            set_warning_buffer(None)
