"""Each option is declared once, as a field made by `option`. Its flag, its help and its keyword follow from that."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import Field, field, fields, is_dataclass
from typing import Any, TypeVar, get_args

from bnfold.errors import UsageError

_Options = TypeVar("_Options")


def option(
    default: object,
    description: str,
    metavar: str | None = None,
    read: Callable[[Any], object] | None = None,
    flag_type: Any = None,
) -> Any:
    """`read` turns what a flag or a keyword gave into the field's value. `flag_type` is the flag's, if that differs."""
    metadata = {"help": description, "metavar": metavar, "read": read, "flag_type": flag_type}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def as_globs(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def require_choice(name: str, value: str | None, choices: object) -> None:
    if value is not None and value not in get_args(choices):
        raise UsageError(f"{name} is {value!r}; choose one of {', '.join(get_args(choices))}")


def require_at_least(flag: str, value: int | None, least: int) -> None:
    if value is not None and value < least:
        raise UsageError(f"{flag} is {value}; give {least} or more")


def declared_options(group: Any) -> Iterator[tuple[type, "Field[Any]"]]:
    """The options of one of these classes and of those that it holds, each with its class."""
    for declared in fields(group):
        if is_dataclass(declared.type):
            yield from declared_options(declared.type)
        elif declared.metadata:
            yield group, declared


def from_keywords(group: type[_Options], keywords: Mapping[str, Any]) -> _Options:
    """Takes each field from the keyword of its name. One that is absent or None keeps its default."""
    values: dict[str, object] = {}
    for declared in fields(group):  # type: ignore[arg-type]
        if isinstance(declared.type, type) and is_dataclass(declared.type):
            values[declared.name] = from_keywords(declared.type, keywords)
        elif (given := keywords.get(declared.name)) is not None:
            read = declared.metadata.get("read")
            values[declared.name] = read(given) if read else given
    return group(**values)


def flag_of(declared: "Field[Any]") -> str:
    return f"--{'no-' if declared.default is True else ''}{declared.name.replace('_', '-')}"


def flags_given(options: Any) -> dict[str, object]:
    """The flags that give these options, with their values."""
    given: dict[str, object] = {}
    for declared in fields(options):
        value = getattr(options, declared.name)
        if is_dataclass(declared.type):
            given |= flags_given(value)
        elif declared.metadata and value not in (declared.default, {}):
            given[flag_of(declared)] = value
    return given


def command_words(flags: Mapping[str, object]) -> Iterator[str]:
    """As a user would type these flags and their values."""
    for flag, value in flags.items():
        if isinstance(value, bool):
            yield flag
            continue
        if isinstance(value, Mapping):
            texts = [f"{name}={_as_typed(sizes)}" for name, sizes in value.items()]
        elif isinstance(value, list | tuple) and not all(isinstance(part, float) for part in value):
            texts = list(map(str, value))
        else:
            texts = [_as_typed(value)]
        for text in texts:
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_typed, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
