"""Entry point of the `fastssl` command. It reports errors that a user can fix as one line, without a traceback."""

import atexit
import errno
import gc
import os
import sys

from fastssl.commands.parser import COMMANDS, parse_arguments
from fastssl.config.errors import is_out_of_memory
from fastssl_pipelines.utils.errors import StorageError, UsageError
from fastssl_pipelines.utils.terminal import escape_unprintable
from fastssl_pipelines.utils.url_arguments import register_urls

GC_THRESHOLD = 100_000  # allocations. At the default, importing torch triggers full collections.


def _format_error(error: Exception) -> str | None:
    """Return a one-line message, or None for an internal error, which keeps its traceback."""
    message = str(error)
    if isinstance(error, UsageError | StorageError):
        return message
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "the disk is full: free some space and repeat the command; files saved earlier are intact"
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename} ({error.strerror}): check the path and its permissions"
    if is_out_of_memory(error):
        suggestion = getattr(error, "__notes__", ["lower --batch-size or --size, or use --loader stream"])[-1]
        return f"out of memory: {suggestion}; any checkpoint is intact"
    if "RANK" in os.environ and ("by peer" in message or "Broken pipe" in message):
        return "another rank exited unexpectedly: repeat the command with the same --out to resume"
    return None


def _register_argument(argument: str) -> str:
    """Return `argument` without the credentials of its URL, if it is one, or is --FLAG=URL."""
    flag, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    return flag + separator + register_urls(value)


def main(argv: list[str] | None = None) -> None:
    if argv is None:
        argv = sys.argv[1:] = list(map(_register_argument, sys.argv[1:]))  # trackers record sys.argv
    try:
        options = parse_arguments(list(map(_register_argument, argv)))
        COMMANDS[options.pop("command")].run_command(**options)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = _format_error(error)
        if message is None:
            raise
        should_print = error.should_print if isinstance(error, UsageError) else True
        if should_print or (should_print is None and os.environ.get("LOCAL_RANK", "0") == "0"):
            print(f"fastssl: {escape_unprintable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _exit_without_teardown() -> None:
    """Run the other exit handlers, and skip destroying the modules, which takes torch a second or more."""
    atexit.unregister(_exit_without_teardown)
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


def run_script() -> None:
    """Run `main` as the whole process."""
    gc.set_threshold(GC_THRESHOLD)
    main()
    atexit.register(_exit_without_teardown)  # the first handler to run, once all threads are joined
