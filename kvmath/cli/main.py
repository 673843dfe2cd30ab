"""The `kvmath` program."""

import atexit
import codecs
import gc
import importlib
import io
import os
import re
import signal
import sys
from typing import TYPE_CHECKING, Any

from .. import __version__
from .._core.errors import KvmathError, one_of, printable
from .._core.spellings import nearest

if TYPE_CHECKING:
    import typer

# Each command's module and function. Only the one that is asked for is loaded.
_COMMANDS = {
    "kv": ("floors", "kv"),
    "fit": ("fit", "fit"),
    "diagnose": ("diagnose", "diagnose"),
    "roofline": ("floors", "roofline"),
    "crossover": ("floors", "overtakes"),
    "hierarchy": ("catalogue", "hierarchy"),
    "estimate": ("estimate", "estimate"),
    "forecast": ("forecast", "forecast"),
    "plan": ("plan", "plan"),
    "fleet": ("fleet", "fleet"),
    "calibrate": ("calibrate", "calibrate"),
    "list": ("catalogue", "list_specs"),
    "import": ("catalogue", "import_model"),
}


def program(wanted: str | None = None) -> "typer.Typer":
    """With only the `wanted` command, if that is one."""
    import typer

    class Command(typer.core.TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            try:
                return super().parse_args(ctx, args)
            except Exception as error:  # click's NoSuchOption, which some releases of typer have their own copy of
                if hasattr(error, "possibilities") and hasattr(error, "option_name"):
                    flags = [flag for option in self.params for flag in option.opts if flag.startswith("--")]
                    error.possibilities = nearest(error.option_name, flags)
                raise

    app = typer.Typer(
        callback=lambda: None,  # so that a lone command keeps its name
        help="The arithmetic of LLM inference: does it fit, how fast can it go, how fast will it go, and why.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name, (module, function) in _COMMANDS.items():
        if name == wanted or wanted not in _COMMANDS:
            command = getattr(importlib.import_module(f".{module}", __package__), function)
            app.command(name, cls=Command, short_help=command.__doc__)(command)
    return app


def _normalised(words: list[str]) -> list[str]:
    """Take underscores in flags, as vLLM does. Refuse an unknown command, and a comma that could mean two things."""
    from .sweeps import refuse_ambiguous

    if words and not words[0].startswith("-"):
        one_of("the command", words[0], _COMMANDS)
    for word in words:
        refuse_ambiguous(re.sub(r"^--[\w-]+=", "", word).strip())
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    """For a console that lacks a letter, such as the multiplication sign."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return lacking.replace("×", "*").encode("ascii", "backslashreplace").decode(), error.end


def _tune_process() -> None:
    """Most of a command's time goes on imports, and on leaving. Neither makes garbage that is worth collecting."""
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them reads every installed package


def _loaded(command: str | None, whole_process: bool) -> "typer.Typer":
    """Ctrl-C ends the process at once while it imports: a library would turn the interrupt into an error of its own."""
    if not whole_process or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return program(command)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    app = program(command)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return app


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        _tune_process()
    words = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("kvmath", _in_ascii)
        sys.stdout.reconfigure(errors="kvmath")
    if words == ["--version"]:
        print(f"kvmath {__version__}")
        return
    try:
        try:
            _loaded(words[0] if words else None, arguments is None)(_normalised(words), prog_name="kvmath")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except KvmathError as error:
        print(f"kvmath: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # files word their own errors, so this is the output's
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush again as it exits
        if not isinstance(error, BrokenPipeError):
            print(f"kvmath: {printable(str(error.filename or 'the output'))}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
