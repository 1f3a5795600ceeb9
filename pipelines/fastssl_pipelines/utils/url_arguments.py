"""The entry point of URLs into the public functions, after which no argument contains credentials."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import expire_mirrors
from fastssl_pipelines.utils.remote import is_url, register_url

LOCAL_PARAMETERS = ("out", "page", "save", "heatmaps", "recipe", "table")
COLLAPSED_URL_PATTERN = re.compile(r"(s3a?|gc?s|https?|az|abfss?|s?ftp):/")  # Path turns :// into :/


def register_urls(value: Any) -> Any:
    """Apply `register_url` to `value`, or to its items if it is a list. Other values are unchanged."""
    if isinstance(value, Path) and (match := COLLAPSED_URL_PATTERN.match(str(value))):
        raise UsageError(f"a Path cannot hold a {match[1]}:// URL: pass it as a str")
    if isinstance(value, list | tuple) and any(isinstance(item, str | Path) for item in value):
        return (list if isinstance(value, list) else tuple)(map(register_urls, value))
    return register_url(value) if is_url(value) else value


def accept_urls[**Parameters, Result](
    *remote_parameters: str,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorate a public function. It rejects URLs for LOCAL_PARAMETERS, except for `remote_parameters`."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        parameters = inspect.signature(function).parameters.values()
        positional_names = [item.name for item in parameters if item.kind == item.POSITIONAL_OR_KEYWORD]

        @wraps(function)
        def call_function(*arguments: Any, **options: Any) -> Result:
            arguments = tuple(map(register_urls, arguments))
            options = {name: register_urls(value) for name, value in options.items()}
            for name, value in [*zip(positional_names, arguments, strict=False), *options.items()]:
                if is_url(value) and name in LOCAL_PARAMETERS and name not in remote_parameters:
                    raise UsageError(f"{function.__name__} cannot use {value} as its {name}: expected a local path")
            expire_mirrors()
            return function(*arguments, **options)

        return call_function

    return decorate
