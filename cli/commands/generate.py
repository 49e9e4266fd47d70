"""`ftrain generate`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer
from ftrain_cli.options import Base, Code, Weights

from ftrain.trainer.report.console import plain_console, printable


def command(
    run: Weights,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="What to continue or answer.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A chat's system text.")] = None,
    max_tokens: int = 128,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Draw from only this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw from the fewest tokens that hold this much probability.")] = 1.0,
    seed: int = 0,
    chat: Annotated[bool | None, typer.Option("--chat/--raw", help="By default, as the run's data was.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="In place of the run's own.")] = None,
    base: Base = None,
    model: Code = None,
    precision: Annotated[str, typer.Option(help="As train.precision.")] = "auto",
    compile: Annotated[bool, typer.Option("--compile", help="Slower to start, faster for each token.")] = False,
) -> None:
    """Print a continuation as it is made. Without --prompt, hold a conversation, a line at a time."""
    from ftrain.commands.generate import Writer
    from ftrain.generation.sampling import Sampling

    sampling, console = Sampling(max_tokens, temperature, top_k, top_p, seed), plain_console()
    writer = Writer(
        run,
        sampling,
        system=system,
        chat=chat,
        tokenizer=tokenizer,
        base=base,
        code=model,
        precision=precision,
        compile=compile,
    )
    for text in _typed() if prompt is None else [prompt]:
        for piece in writer.reply(text):
            print(printable(piece), end="", flush=True)
        console.print()


def _typed() -> Iterator[str]:
    """Yields the lines of standard input that are not blank, until it ends."""
    if is_terminal := sys.stdin.isatty():
        print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> " * is_terminal)).strip():
                yield line
