"""`ftrain predict`: one answer for each record of a file, in its order, a window of records at a time."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ftrain.commands.generate import prompting_for
from ftrain.core.errors import UserError
from ftrain.core.model import IGNORED
from ftrain.core.state import State
from ftrain.data.columns import Columns
from ftrain.data.examples import Examples, encode_items
from ftrain.data.fields import Item
from ftrain.data.mixture import Mixture
from ftrain.data.progress import Reading
from ftrain.data.questions import Questions
from ftrain.data.rows import ExampleRows
from ftrain.generation import ROWS
from ftrain.generation.batching import rounded_up, stream
from ftrain.generation.prompting import Prompting
from ftrain.generation.sampling import Sampling
from ftrain.interop.pretrained import Pretrained
from ftrain.launch.signals import StopRequest
from ftrain.runtime.parameters import whole
from ftrain.runtime.step import Step
from ftrain.spec.job import Job
from ftrain.trainer.report.console import printable

_WINDOW, _WINDOW_CHARACTERS = 2048, 1 << 20
"""So many records, of so much text, are held at once. A larger window packs and batches better."""
_AFTER_EMPTY = "come after empty rows, which are no records and get no line"
_SHORTEST_ROW, _BATCH_TOKENS = 128, 4096

Answer = dict[str, Any]


def predict(job: Job, stop: StopRequest, source: str, known: Mapping[str, str]) -> None:
    """Prints the answers as JSON Lines. `known` has the names of the columns that the model's run read."""
    stop.quit_on_request()
    data, classes = job.spec.data, job.architecture.config.classes
    if not job.architecture.weights or (job.architecture.config.is_classifier and not classes):
        raise UserError(
            f"{job.spec.model.weights} has no trained head to predict with. Give a run that has trained one."
        )
    questions = Questions(source, Columns(data.columns, None, data.ignore), known, classes)
    step = job.make_step()
    state, is_first = job.first_state(step), step.world.rank == 0
    answer, blank = (_labels, {"label": None, "score": None}) if classes else (_completions, {"completion": None})
    notes: dict[str, list[Any]] = {}
    done = 0
    with Reading(questions.readers, "Predicting", quiet=not is_first).shown() as reading:
        for window in _windows(item for reader, raw in reading for item in questions.read(reader, raw)):
            answers = answer(job, step, state, [item for item in window if not item.lack], done)
            for item in window:
                found, note = (blank, f"have {item.lack}, and are answered with null") if item.lack else next(answers)
                for each in filter(None, (_AFTER_EMPTY if item.record.after_empty else "", note)):
                    notes.setdefault(each, [0, item.record.place])[0] += 1
                if is_first:
                    print(json.dumps(found), flush=not classes)
            done += len(window)
            reading.show()
    sys.stdout.flush()
    counts = (f"{count:,} of {done:,} records {note} (first {place})." for note, (count, place) in notes.items())
    for line in [*questions.found.notes, *counts] if is_first else ():
        print(printable(line), file=sys.stderr)


def _windows(items: Iterable[Item]) -> Iterator[list[Item]]:
    window, size = [], 0
    for item in items:
        window.append(item)
        if (size := size + sum(map(len, item.texts))) >= _WINDOW_CHARACTERS or len(window) == _WINDOW:
            yield window
            window, size = [], 0
    yield window


def _labels(job: Job, step: Step, state: State, items: Sequence[Item], first: int) -> Iterator[tuple[Answer, str]]:
    """Yields each item's answer, with anything to say of it. The texts are packed, so that no work goes to padding."""
    config, limit, ranks = job.architecture.config, job.spec.data.seq_len, job.plan.mesh.data_ranks
    examples = encode_items(
        [(item, 0) for item in items], job.architecture.origin.tokenizer, 0 if config.is_encoder else -1
    )
    held = Examples.of(examples)
    rows = ExampleRows(held, min(limit, rounded_up(held.longest, _SHORTEST_ROW)), True, False, [0])
    most, chances = ranks * max(1, _BATCH_TOKENS // rows.seq_len), torch.empty(len(items), len(config.classes or ()))
    for numbers in (range(start, min(start + most, rows.count)) for start in range(0, rows.count, most)):
        size = min(most, ranks * rounded_up(-(-len(numbers) // ranks), 2))
        batch = Mixture([rows], rows.seq_len).filled(((0, number) for number in numbers), size)
        logits = cast(Tensor, whole(step.logits(state, batch))).cpu()[batch["targets"] != IGNORED]
        chances[np.concatenate([rows.members(number) for number in numbers])] = logits.float().softmax(-1)
    for item, is_nan in zip(items, chances.isnan().any(1).tolist(), strict=True):
        if is_nan:
            raise job.plan.precision.not_finite(item.record.place)
    for example, score, best in zip(examples, *(each.tolist() for each in chances.max(1)), strict=True):
        note = f"are cut to data.seq_len = {limit:,} tokens" * (len(example.inputs) > limit)
        yield {"label": (config.classes or ())[best], "score": score}, note


def _completions(job: Job, step: Step, state: State, items: Sequence[Item], first: int) -> Iterator[tuple[Answer, str]]:
    """Yields each item's answer as soon as those before it are complete too."""
    spec, origin = job.spec, job.architecture.origin
    prompting = replace(
        prompting_for(str(spec.model.weights), cast(Pretrained, origin.pretrained), spec.data.tokenizer),
        tokenizer=origin.tokenizer,
    )
    sampling = Sampling(spec.eval.max_tokens, spec.eval.temperature, seed=spec.seed, stop=prompting.stop)
    prompts = [_prompt(prompting, item, getattr(job.architecture.config, "context", None)) for item in items]
    made: list[list[int]] = [[] for _ in items]
    finished, given = set(), 0
    for token in stream(step, state, prompts, sampling, ROWS, first):
        made[token.prompt - first].append(token.id)
        finished |= {token.prompt - first} if token.is_last else set()
        while given in finished:
            text = "".join(prompting.spell(prompts[given], (id for id in made[given] if id not in prompting.stop)))
            yield (
                {"completion": text},
                "have not ended within eval.max_tokens" * (made[given][-1] not in prompting.stop),
            )
            given += 1


def _prompt(prompting: Prompting, item: Item, positions: int | None) -> list[int]:
    try:
        ids = prompting.encode(item.chat or item.text or "")
    except UserError as error:
        raise item.record.fault(str(error)) from None
    if positions and len(ids) > positions:
        raise item.record.fault(
            f"its prompt has {len(ids):,} tokens, and the model {positions:,} positions. Shorten it."
        )
    return ids
