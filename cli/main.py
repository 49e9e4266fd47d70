"""The commands. Those that need torch import it late, so that help and spec errors come at once."""

import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from ftrain.core.errors import RunError, UserError
from ftrain.core.redaction import redacted
from ftrain.trainer.report.console import plain_console, printable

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
Hardware = Annotated[str, typer.Option(help="a100, h100, h200, local, or a TOML file of figures.")]
Code = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Where the run's model is, if it is your own.")]
Base = Annotated[str | None, typer.Option(help="Where the run's frozen weights are, if they have moved.")]


@app.command()
def init(name: Annotated[str, typer.Argument(help="Such as tiny, llama_7b or instructions_lora.")]) -> None:
    """Write a shipped spec into the current folder."""
    from ftrain_cli.shipped import copy_spec

    file = copy_spec(name)
    print(f"Wrote {file}. To train: ftrain run {file}")


@app.command()
def run(
    spec: SpecFile,
    overrides: Overrides = None,
    compile_only: Annotated[bool, typer.Option("--compile-only", help="Warm the compiler's cache, and exit.")] = False,
) -> None:
    """Train. Starts its own ranks, or joins those of torchrun or Slurm. Run again, it resumes."""
    from ftrain.launch import tasks
    from ftrain.spec.loading import load_spec

    task = tasks.Task("ftrain.trainer.loop:warm_cache") if compile_only else tasks.Task()
    tasks.run(lambda: (load_spec(spec, overrides or ()), task))


@app.command()
def inspect_sharding(
    spec: SpecFile,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(min=1, help="Plan for this many; fsdp takes the rest.")] = None,
    hardware: Hardware = "local",
    tensors: Annotated[str | None, typer.Option(metavar="GLOB", help="List only the paths that match.")] = None,
    tile: Annotated[str | None, typer.Option(metavar="PATH", help="Draw how this tensor lies on the ranks.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show placements, stages, collectives and memory, with no ranks and no GPU."""
    from ftrain.spec.loading import load_spec

    checked = load_spec(spec, overrides or ())
    from ftrain_cli.sharding import print_sharding

    from ftrain.commands.inspect import inspect

    with redirect_stdout(sys.stderr):
        found = inspect(checked, devices, hardware, tensors, tile)
    print(json.dumps(found, indent=2)) if as_json else print_sharding(found)


@app.command()
def plan(
    spec: SpecFile,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(min=1, max=1 << 20, help="By default, this machine's.")] = None,
    hardware: Hardware = "local",
    measure: Annotated[bool, typer.Option("--measure", help="Time the best few for real, here.")] = False,
    top: Annotated[int, typer.Option(min=1, help="How many --measure times.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts that fit, by predicted step time."""
    from ftrain.spec.loading import load_spec

    checked = load_spec(spec, overrides or ())
    from ftrain_cli.layouts import print_layouts

    from ftrain.commands.plan import rank_layouts

    with redirect_stdout(sys.stderr):
        found = rank_layouts(checked, devices, hardware, top * measure, lambda text: print(printable(text)))
    print(json.dumps(found, indent=2)) if as_json else print_layouts(found)


@app.command()
def verify(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec, or a folder that --save wrote.")],
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1)] = 2,
    tolerance: Annotated[float | None, typer.Option(min=0, help="Of a tensor's norm; 0 compares hashes.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep each layer's statistics and hashes.")] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="Have --save keep the values too.")] = False,
    against: Annotated[Path | None, typer.Option(metavar="DIR", help="Compare with what --save kept.")] = None,
) -> None:
    """Check the spec's layout, precision and compilation against one eager fp32 process."""
    from ftrain.launch import tasks
    from ftrain.spec.loading import load_spec

    if tensors and not save:
        raise UserError("--tensors adds to what --save keeps. Give --save DIR too.")
    if against and spec.is_dir():
        from ftrain.commands.verify.task import compare_saved

        return compare_saved(spec, against, tolerance)
    options = {"steps": steps, "tolerance": tolerance, "save": save, "tensors": tensors, "against": against}
    tasks.run(lambda: (load_spec(spec, overrides or ()), tasks.Task("ftrain.commands.verify.task:verify", options)))


@app.command()
def prepare(
    spec: SpecFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print N examples, with what carries loss marked.")] = 0,
) -> None:
    """Tokenize a spec's data ahead of time."""
    from ftrain.spec.loading import load_spec

    checked = load_spec(spec, overrides or ())
    from ftrain_cli.examples import print_prepared

    print_prepared(checked, show)


@app.command("eval")
def evaluate(
    run: Run, overrides: Overrides = None, as_json: AsJson = False, base: Base = None, model: Code = None
) -> None:
    """Loss, and perplexity or accuracy, on all of data.valid."""
    from ftrain.launch import tasks

    def make_spec() -> tuple[Any, tasks.Task]:
        from ftrain.spec.saved import spec_for_evaluation

        spec, facts = spec_for_evaluation(run, overrides or (), base, model)
        return spec, tasks.Task("ftrain.commands.evaluate:evaluate_run", facts | {"as_json": as_json}, training=False)

    tasks.run(make_spec)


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
    model: Code = None,
    compile: Annotated[bool, typer.Option("--compile", help="Slower to start, faster for each token.")] = False,
) -> None:
    """Print a continuation as it is made."""
    from ftrain.commands.generate import continue_text
    from ftrain.generation import Sampling

    sampling, console = Sampling(max_tokens, temperature, top_k, top_p, seed), plain_console()
    for text in continue_text(
        run, prompt, sampling, chat=chat, tokenizer=tokenizer, base=base, code=model, compile=compile
    ):
        print(printable(text), end="", flush=True)
    console.print()


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[str, typer.Option(help="hf (Hugging Face, adapters merged), peft or llmc.")] = "hf",
    base: Base = None,
    model: Code = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. By default, one that loses nothing.")] = None,
) -> None:
    """Write weights that other tools load."""
    from ftrain.interop import exporting

    step = exporting.export(run, folder, format, base, model, dtype)
    plain_console().print(printable(f"Exported step {step} to {folder}."))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="ftrain")
    except (UserError, RunError, OSError) as error:
        print(f"Error: {printable(redacted(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception:
        sys.exit(printable(redacted(traceback.format_exc())))
