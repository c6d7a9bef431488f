"""Turns the options that `bnfold.options` declares into typer's flags, and their values back into options."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import Field, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from bnfold.options import declared_options, flag_of, from_keywords

# The command line as the user typed it, for the reports.
COMMAND_LINE = ContextVar("command line", default="")


Command = Callable[..., int]


class Display(NamedTuple):
    """How to show the results."""

    json: bool
    verbose: bool = False
    reports: Sequence[Path] = ()


def switch(description: str, *names: str, **settings: Any) -> Any:
    """A flag that takes no value."""
    return typer.Option(*names, help=description, metavar="", show_default=False, **settings)


def _show_help(context: typer.Context, is_asked: bool) -> None:
    if is_asked:
        typer.echo(context.get_help())
        raise typer.Exit


# typer's own is listed as taking a <bool>.
HelpFlag = Annotated[bool, switch("Show this help.", "--help", "-h", is_eager=True, callback=_show_help)]
JsonFlag = Annotated[bool, switch("Print the result as one JSON document.", "--json")]
RecursiveFlag = Annotated[bool, switch("Take the models in a folder's subfolders too.", "--recursive")]
Models = Annotated[list[Path], typer.Argument(help="ONNX models, or folders of them.", metavar="MODEL")]
BESIDE_THE_ORIGINAL = "By default, ORIGINAL's name with .fused.onnx."


def output_flag(default: str) -> Any:
    return typer.Option("--output", "-o", metavar="OUT", help=f"By default, {default}. For several models, a folder.")


def _display_flags(
    report: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Write a report: FILE.md or FILE.html. Repeatable.")
    ] = None,
    json: JsonFlag = False,
    verbose: Annotated[bool, switch("List every node.", "--verbose", "-v")] = False,
) -> Display:
    return Display(json, verbose, report or ())


def with_flags(*, without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Show typer a flag for each option, in place of a command's parameter whose type is a class of options.

    `without` names the options that mean nothing to the command. A flag that it declares itself replaces the option's.
    """

    def decorated(command: Command) -> Command:
        declared, listed = inspect.signature(command).parameters, list[inspect.Parameter]()
        negated = set[str]()
        for parameter in declared.values():
            if parameter.annotation is Display:
                listed += inspect.signature(_display_flags).parameters.values()
            elif is_dataclass(parameter.annotation):
                for group, option in declared_options(parameter.annotation):
                    if option.name not in (*declared, *without):
                        listed.append(_parameter_for(option, getattr(group, "help_heading", None)))
                        negated |= {option.name} if option.default is True else set()
            else:
                listed.append(parameter)
        listed.append(inspect.Parameter("_help", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=HelpFlag))

        @wraps(command)
        def expanded(**values: Any) -> int:
            keywords = {name: not value if name in negated else value for name, value in values.items()}
            arguments = {name: keywords.pop(name) for name in declared if name in keywords}
            for name, parameter in declared.items():
                if parameter.annotation is Display:
                    arguments[name] = _display_flags(values["report"], values["json"], values["verbose"])
                elif name not in arguments:
                    arguments[name] = from_keywords(parameter.annotation, keywords)
            return command(**arguments)

        listed = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in listed]
        expanded.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
        return expanded

    return decorated


def _parameter_for(option: "Field[Any]", panel: str | None) -> inspect.Parameter:
    description, flag_type = option.metadata["help"], option.metadata["flag_type"]
    parsed, default = (flag_type | None, None) if flag_type else (option.type, option.default)
    if option.type is bool:
        default, flag = False, switch(description, flag_of(option), rich_help_panel=panel)
    else:
        flag = typer.Option(
            flag_of(option), help=description, metavar=option.metadata["metavar"], rich_help_panel=panel
        )
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[parsed, flag]
    )
