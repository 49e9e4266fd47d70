"""The `ftrain` program: finds the commands, and turns their errors into one message and an exit status."""

import os
import sys
import traceback
from importlib import import_module

import typer

from ftrain.core.errors import RunError, UserError
from ftrain.core.redaction import redacted
from ftrain.trainer.report.console import printable

COMMANDS = (
    "init",
    "run",
    "inspect-sharding",
    "plan",
    "verify",
    "prepare",
    "eval",
    "compare",
    "predict",
    "generate",
    "export",
    "doctor",
)
app = typer.Typer(
    help="Train models on any mesh: change the mesh, keep the run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


for _name in COMMANDS:
    app.command(_name)(import_module(f"ftrain_cli.commands.{_name.replace('-', '_')}").command)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="ftrain")
    except (UserError, RunError, OSError) as error:
        print(f"Error: {printable(redacted(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception:
        sys.exit(printable(redacted(traceback.format_exc())))
