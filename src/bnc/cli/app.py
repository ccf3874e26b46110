"""Assemble the subcommands into one Typer program."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from bnc import __version__
from bnc.cli import demo, model_commands, output_commands, utility_commands

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "train": model_commands.run_train,
    "import": model_commands.run_import,
    "adapt": model_commands.run_adapt,
    "predict": output_commands.run_predict,
    "check": output_commands.run_check,
    "calibrate": model_commands.run_calibrate,
    "evaluate": output_commands.run_evaluate,
    "suggest": output_commands.run_suggest,
    "review": model_commands.run_review,
    "report": output_commands.run_report,
    "embed": output_commands.run_embed,
    "export": output_commands.run_export,
    "benchmark": utility_commands.run_benchmark,
    "info": utility_commands.run_info,
    "backbones": utility_commands.run_backbones,
    "cache": utility_commands.run_cache,
}


def build_program() -> TyperGroup:
    """Return the `bnc` program."""
    app = typer.Typer(
        help="Adapt an image classifier to a new setting from unlabelled images alone.",
        epilog="New here? Run `bnc demo`. Each command's --help has examples.",
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_show_overview)
    for name, command in _COMMANDS.items():
        app.command(name, cls=_Command)(_expand_option_groups(command))
    return cast(TyperGroup, typer.main.get_command(app))


def _show_overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"bnc {__version__}" if version else context.get_help())
        raise typer.Exit


def _expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Present each dataclass parameter of `command` to Typer as the options that it declares."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in declared if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [p for p in declared if p.name not in groups]
    parameters += [p.replace(kind=p.KEYWORD_ONLY) for x in members.values() for p in x.values()]

    @functools.wraps(command)
    def run_command(**arguments: object) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{key: arguments.pop(key) for key in members[name]})
        command(**arguments)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return run_command


class _Command(TyperCommand):
    """Help in the usual notation, where Typer's shows Python types. Arguments are `hidden`."""

    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        required = (
            f"{p.metavar}" if isinstance(p, TyperArgument) else f"{p.opts[-1]} {p.metavar}"
            for p in self.params
            if p.required
        )
        return [*required, "[OPTIONS]"]

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        arguments = (p for p in self.params if isinstance(p, TyperArgument))
        if rows := [(f"{p.metavar}", f"{p.help}") for p in arguments]:
            with formatter.section("Arguments"):
                formatter.write_dl(rows)
        super().format_options(ctx, formatter)
