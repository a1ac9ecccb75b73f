"""The table of commands. A command's module is imported only to run it, so `--help` is quick."""

import functools
import inspect
import io
import pkgutil
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from corral.cli.output import printable
from corral.config.spelling import meant
from corral.errors import CorralError

COMMANDS = {
    "serve": ("serve:serve", "Serve models over HTTP."),
    "chat": ("chat:chat", "Chat in the terminal, with or without a running server."),
    "run": ("chat:run", "Pull a model if need be, and chat with it."),
    "launch": ("launch:launch", "Start Codex, Claude Code or opencode on the running server."),
    "batch": ("batch:batch", "Run a JSONL file of requests, with or without a running server."),
    "pull": ("store:pull", "Bring models into the store, or update them."),
    "list": ("store:list_models", "List the models in the store."),
    "show": ("show:show", "Say what a model is, what it can do and whether it fits."),
    "cp": ("store:copy", "Give a model in the store one more name."),
    "rm": ("store:remove", "Take models out of the store. Your own files stay."),
    "ps": ("client:ps", "List the models that the running server has in memory."),
    "stop": ("client:stop", "Unload models from the running server."),
    "reload": ("reload:reload", "Have the running server read its config file again."),
    "usage": ("usage:usage", "Show tokens by key, model and day."),
    "devices": ("store:devices", "List the devices that models can run on."),
    "doctor": ("doctor:doctor", "Report on this machine, and what would make corral slow or fail."),
    "bench": ("bench:bench", "Measure prompt and generation speed, by batch size."),
}
"""Each command's function, as `module:name` in this package, and the first line of its help.

The function's parameters are Typer's, and its docstring is the rest of the help. It may be `async`.
"""

_OLLAMAS_COMMANDS = {
    "ls": "Use `corral list`.",
    "start": "Use `corral serve`.",
    "help": "Use `corral --help`.",
    "version": "Use `corral --version`.",
    "create": "`corral pull NAME=SOURCE` imports a model, and a [models.NAME] table tunes one.",
    "push": "Models are shared on Hugging Face, with `hf upload`.",
    "signin": "Models come from Hugging Face. Sign in there with `hf auth login`.",
}


class _LazyCommands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if ctx.resilient_parsing:  # The shell is completing a line, which is no mistake yet.
            return (args[0], _load(args[0]), args[1:]) if args[0] in COMMANDS else (None, None, [])
        name, *rest = args
        if name not in COMMANDS:
            likely = meant(name, COMMANDS)
            hint = f"Did you mean {likely}?" if likely else "`corral --help` lists them."
            _refuse(f"{name} is not a command. {_OLLAMAS_COMMANDS.get(name, hint)}")
        command = _load(name)
        if name == "serve" and "--help" not in rest:
            _check_serve_flags(command, rest)
        return name, command, rest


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


def _load(name: str) -> Any:
    location, summary = COMMANDS[name]
    function = pkgutil.resolve_name(f"{__package__}.{location}")
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, help=f"{summary} {inspect.getdoc(function) or ''}")(_as_command(function))
    return typer.main.get_command(single)


def _check_serve_flags(command: Any, arguments: list[str]) -> None:
    from corral.cli.serve_flags import advice_on_flags

    options = (each for each in command.params if isinstance(each, TyperOption))
    own = {flag: not option.is_flag for option in options for flag in option.opts}
    if advice := advice_on_flags(arguments, own):
        _refuse(advice)


def _refuse(cause: str, status: int = 2) -> NoReturn:
    typer.echo(f"corral: {printable(cause)}", err=True)
    raise typer.Exit(status)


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
        _refuse(cause, status=1)

    return run
