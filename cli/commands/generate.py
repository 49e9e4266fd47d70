"""`ftrain generate`."""

from typing import Annotated

import typer
from ftrain_cli.options import Base, Code, Run

from ftrain.trainer.report.console import plain_console, printable


def command(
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
