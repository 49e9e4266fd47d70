"""The commands. Those that need torch import it late, so that help and spec errors come at once."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ftrain.core.errors import RunError, UserError
from ftrain.trainer.report import plain_console, printable

app = typer.Typer(
    help="Train models on any mesh: change the mesh, keep the run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.", readable=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as mesh.tp=2.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or one checkpoint.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Base = Annotated[str | None, typer.Option(help="Where the run's frozen weights are, if they have moved.")]


@app.command()
def run(spec: SpecFile, overrides: Overrides = None) -> None:
    """Train. Starts its own ranks, or joins those of torchrun or Slurm. Run again, it resumes."""
    from ftrain.trainer import launch
    from ftrain.trainer.spec_file import load_spec

    launch.run(lambda: (load_spec(spec, overrides or ()), launch.Task()))


@app.command()
def inspect_sharding(
    spec: SpecFile,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(min=1, help="Plan for this many; fsdp takes the rest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show where each tensor and stage would go, with no ranks and no GPU."""
    from ftrain.trainer.spec_file import load_spec

    checked = load_spec(spec, overrides or ())
    from ftrain_cli.tables import print_sharding

    from ftrain.trainer.inspection import inspect

    found = inspect(checked, devices)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_sharding(found)


@app.command()
def prepare(
    spec: SpecFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print N examples, with what carries loss marked.")] = 0,
) -> None:
    """Tokenize a spec's data ahead of time."""
    from ftrain.trainer.spec_file import load_spec

    checked = load_spec(spec, overrides or ())
    from ftrain_cli.examples import print_prepared

    print_prepared(checked, show)


@app.command("eval")
def evaluate(run: Run, overrides: Overrides = None, as_json: AsJson = False, base: Base = None) -> None:
    """Loss, and perplexity or accuracy, on all of data.valid."""
    from ftrain.trainer import launch

    def make_spec() -> tuple[Any, launch.Task]:
        from ftrain.trainer.saved_spec import spec_for_evaluation

        spec, step = spec_for_evaluation(run, overrides or (), base)
        options = {"as_json": as_json, "step_number": step}
        return spec, launch.Task("ftrain.trainer.evaluation:evaluate_run", options, training=False)

    launch.run(make_spec)


@app.command()
def generate(
    run: Run,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to continue, or for a chat model, to answer.")],
    max_tokens: int = 128,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Draw from only this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw from the fewest tokens that hold this much probability.")] = 1.0,
    seed: int = 0,
    chat: Annotated[bool | None, typer.Option("--chat/--raw", help="By default, as the run's data was.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="In place of the run's own.")] = None,
    base: Base = None,
    compile: Annotated[bool, typer.Option("--compile", help="Slower to start, faster for each token.")] = False,
) -> None:
    """Print a continuation as it is made."""
    from ftrain.runtime.generation import Sampling
    from ftrain.trainer.generation import continue_text

    sampling, console = Sampling(max_tokens, temperature, top_k, top_p, seed), plain_console()
    for text in continue_text(run, prompt, sampling, chat=chat, tokenizer=tokenizer, base=base, compile=compile):
        print(printable(text), end="", flush=True)
    console.print()


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[str, typer.Option(help="hf (Hugging Face, adapters merged), peft or llmc.")] = "hf",
    base: Base = None,
) -> None:
    """Write weights that other tools load."""
    from ftrain.checkpoint import exporting

    plain_console().print(printable(f"Exported step {exporting.export(run, folder, format, base)} to {folder}."))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="ftrain")
    except (UserError, RunError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
