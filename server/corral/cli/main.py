"""The table of commands. A command's module is imported only to run it, so `--help` is quick."""

import functools
import inspect
import io
import pkgutil
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from corral.cli.output import printable
from corral.errors import CorralError

COMMANDS = {
    "serve": ("serve:serve", "Serve models over HTTP."),
    "chat": ("chat:chat", "Chat in the terminal, with or without a running server."),
    "pull": ("store:pull", "Bring models into the store, for a server to load on first use."),
    "list": ("store:list_models", "List the models in the store."),
    "show": ("store:show", "Say what a model is, what it can do and whether it fits."),
    "rm": ("store:remove", "Take models out of the store. Your own files stay."),
    "ps": ("client:ps", "List the models that the running server has in memory."),
    "devices": ("store:devices", "List the devices that models can run on."),
    "bench": ("bench:bench", "Measure prompt and generation speed, by batch size."),
}
"""Each command's function, as `module:name` in this package, and the first line of its help.

The function's parameters are Typer's, and its docstring is the rest of the help. It may be `async`.
"""


class _LazyCommands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, _load(name) if name else None, rest


app = typer.Typer(
    cls=_LazyCommands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"corral {version('corral')} (llama-cpp-python {version('llama-cpp-python')})")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", "-v", help="Print the version.", callback=_print_version, is_eager=True
)


@app.callback()
def corral(_version: Annotated[bool, _VERSION] = False) -> None:
    """An OpenAI-compatible inference server for local models."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A reply may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="replace")


def _load(name: str) -> object:
    location, summary = COMMANDS[name]
    function = pkgutil.resolve_name(f"{__package__}.{location}")
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, help=f"{summary} {inspect.getdoc(function) or ''}")(_as_command(function))
    return typer.main.get_command(single)


def _as_command(function: Callable[..., Any]) -> Callable[..., None]:
    """Run a function or a coroutine function, and report its failure in one line."""

    @functools.wraps(function)
    def run(**options: object) -> None:
        try:
            if inspect.iscoroutine(work := function(**options)):
                import uvloop

                uvloop.run(work)
            return
        except CorralError as error:
            cause = error.message
        except BrokenPipeError:
            raise  # Typer ends quietly, as `corral list | head` should.
        except OSError as error:
            cause = ": ".join(map(str, filter(None, (error.strerror or error, error.filename))))
        typer.echo(f"corral: {printable(cause)}", err=True)
        raise typer.Exit(1)

    return run
