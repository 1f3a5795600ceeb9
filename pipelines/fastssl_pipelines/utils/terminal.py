"""Logging and progress bars, on standard error or in a notebook. Results go to standard output."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, ProgressColumn

# Markup is disabled so that brackets in file names are printed literally.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
NOTEBOOK_REFRESH_SECONDS = 0.5


class _ConsoleHandler(logging.Handler):
    """Prints each message above any progress bar, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(escape_unprintable(record.getMessage()))


logger = logging.getLogger("fastssl")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False  # a handler on the root logger would print each message again


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _NotebookProgress(Progress):
    """Updates one cell output. rich's own notebook support needs ipywidgets, and is blank in a saved notebook."""

    def start(self) -> None:
        from IPython.display import display

        self.output = display(self, display_id=True)
        self.drawn_at = self.get_time()

    def update(self, *arguments: Any, **options: Any) -> None:
        super().update(*arguments, **options)
        if self.get_time() - self.drawn_at > NOTEBOOK_REFRESH_SECONDS:
            self.output.update(self)
            self.drawn_at = self.get_time()

    def stop(self) -> None:
        if self.live.transient:
            self.output.update({"text/plain": ""}, raw=True)
        else:
            self.output.update(self)


def is_progress_enabled() -> bool:
    return console.is_terminal or console.is_jupyter


def create_progress_bar(*columns: ProgressColumn, **options: Any) -> Progress:
    progress_class = _NotebookProgress if console.is_jupyter else Progress
    return progress_class(*columns, console=console, disable=not is_progress_enabled(), **options)


def track_progress[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    if not is_progress_enabled():
        yield from items
        return
    with create_progress_bar(transient=True) as bar:
        task = bar.add_task(escape(description), total=total)
        for item in items:
            yield item
            bar.update(task, advance=1)
