"""Error messages for invalid options."""

from collections.abc import Container, Iterable

from pydantic import ValidationError

from fastssl_pipelines.utils.errors import format_suggestion


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_unknown_option(location: str, name: str, known_names: Iterable[str]) -> str:
    return f"{location} is not an option{format_suggestion(name, known_names) or ': see --help'}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


def format_validation_error(
    error: ValidationError, known_names: Iterable[str], origin: str = "", flags: Container[str] = ()
) -> str:
    """Return the first error as one line. Options that are not among `flags` came from `origin`."""
    details = error.errors()[0]
    if len(details["loc"]) < 2:  # a section's name comes first
        return details["msg"].removeprefix("Value error, ")
    name = str(details["loc"][1])
    location = f"{name} in {origin}" if origin and name not in flags else format_flag(name)
    if details["type"] == "extra_forbidden":
        return format_unknown_option(location, name, known_names)
    if details["type"] == "missing":
        return f"{location} has too few values: see --help"
    reason = details["msg"].removeprefix("Value error, ")
    return f"{location} cannot be {details['input']!r}: {reason[0].lower()}{reason[1:]}"
