"""`ftrain eval`."""

from typing import Any

from ftrain_cli.options import AsJson, Base, Code, Overrides, Run


def command(
    run: Run, overrides: Overrides = None, as_json: AsJson = False, base: Base = None, model: Code = None
) -> None:
    """Loss, and perplexity or accuracy, on all of data.valid."""
    from ftrain.launch import tasks

    def make_spec() -> tuple[Any, tasks.Task]:
        from ftrain.spec.saved import spec_for_evaluation

        spec, facts = spec_for_evaluation(run, overrides or (), base, model)
        return spec, tasks.Task("ftrain.commands.evaluate:evaluate_run", facts | {"as_json": as_json}, training=False)

    tasks.run(make_spec)
