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
    """Declares a flag that takes no value."""
    return typer.Option(*names, help=description, metavar="", show_default=False, **settings)


def _show_help(context: typer.Context, is_asked: bool) -> None:
    if is_asked:
        typer.echo(context.get_help())
        raise typer.Exit


# typer's built-in --help is listed as if it took a <bool>, so this one replaces it.
HelpFlag = Annotated[bool, switch("Show this help.", "--help", "-h", is_eager=True, callback=_show_help)]
JsonFlag = Annotated[bool, switch("Print the result as one JSON document.", "--json")]
RecursiveFlag = Annotated[bool, switch("Look for models in subfolders too.", "--recursive")]
Models = Annotated[list[Path], typer.Argument(help="ONNX models, or folders of them.", metavar="MODEL")]
BESIDE_THE_ORIGINAL = "The default is NAME.fused.onnx, beside the original."


def output_flag(default: str) -> Any:
    description = f"Where to write the model. The default is {default}. For several models, give a folder."
    return typer.Option("--output", "-o", metavar="OUT", help=description)


def _display_flags(
    report: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Write a report: FILE.md or FILE.html. Repeatable.")
    ] = None,
    json: JsonFlag = False,
    verbose: Annotated[bool, switch("List every node.", "--verbose", "-v")] = False,
) -> Display:
    return Display(json, verbose, report or ())


def with_flags(*, without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Decorates a command that takes a dataclass of options, so that typer makes a flag for each option in it.

    `without` names the options that don't apply to the command. A flag that the command declares itself replaces the
    option of that name.
    """

    def decorated(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        listed: list[inspect.Parameter] = []
        # The options that are true by default, which their flags turn off.
        negated: set[str] = set()
        for parameter in declared.values():
            if parameter.annotation is Display:
                listed += inspect.signature(_display_flags).parameters.values()
            elif is_dataclass(parameter.annotation):
                for group, option in declared_options(parameter.annotation):
                    if option.name not in (*declared, *without):
                        listed.append(_parameter_for(option, getattr(group, "help_heading", None)))
                        if option.default is True:
                            negated.add(option.name)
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
    """Makes the function parameter from which typer builds an option's flag. `panel` is its heading in --help."""
    description, flag_type = option.metadata["help"], option.metadata["flag_type"]
    parsed, default = (flag_type | None, None) if flag_type else (option.type, option.default)
    if option.type is bool:
        default = False
        flag = switch(description, flag_of(option), rich_help_panel=panel)
    else:
        flag = typer.Option(
            flag_of(option), help=description, metavar=option.metadata["metavar"], rich_help_panel=panel
        )
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[parsed, flag]
    )
