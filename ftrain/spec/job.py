"""A resolved spec: its model, data, optimizer and plan."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from ftrain.core.errors import UserError
from ftrain.core.state import State
from ftrain.data.chat import end_of_reply
from ftrain.data.mixture import Batch
from ftrain.data.tokenizers import BYTES
from ftrain.files.named_code import load_object, names_code, short_name
from ftrain.generation.prompting import Prompting, stated_ends
from ftrain.interop.pretrained import describe
from ftrain.optim import Transform
from ftrain.plan.plan import Plan
from ftrain.runtime.graph_cache import choose_compiler
from ftrain.runtime.hosts import hosts
from ftrain.runtime.step import Step
from ftrain.runtime.world import join
from ftrain.spec.architecture import Architecture
from ftrain.spec.datasets import Datasets
from ftrain.spec.optimizer import make_optimizer
from ftrain.spec.pace import Pace
from ftrain.spec.schema import Spec

Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    """Everything that a run needs, as `resolve` makes it from a spec.

    Its `spec` has every default filled in, and is the one that is stored in the run's folder.
    """

    spec: Spec
    architecture: Architecture
    data: Datasets
    plan: Plan
    pace: Pace
    is_training: bool = True
    """False for a job that only evaluates, whose training data is not read."""

    @property
    def batch(self) -> int:
        """The number of rows in a step, over all ranks; on a ramp, the most."""
        return self.pace.batch

    @cached_property
    def steps(self) -> int:
        """The run's length in steps, whether the spec states it in steps, tokens or epochs."""
        return self.spec.train.steps or self.pace.steps(self._budget)

    @property
    def _budget(self) -> float:
        """The run's length in rows, from train.epochs or train.tokens."""
        train = self.spec.train
        if train.epochs and self.data.is_endless:
            raise UserError('"random" data has no epochs. Set train.steps or train.tokens.')
        return (train.epochs or 0) * self.data.train.count or (train.tokens or 0) / self.data.train.tokens_a_row

    def resumed(self, step: int, run: Mapping[str, Any]) -> "Job":
        """Returns this job as it continues from the checkpoint at `step`, whose record is `run`.

        The batch size may have changed since.
        """
        pace = self.pace.resumed(step, run) if step else self.pace
        return self if pace == self.pace else replace(self, pace=pace)

    @property
    def last_step(self) -> int:
        """The step at which training ends: the run's length, or train.stop_at if that is earlier."""
        return min(self.steps, self.spec.train.stop_at or self.steps)

    @cached_property
    def optimizer(self) -> Transform:
        if steps := self.spec.train.steps:
            return make_optimizer(self.spec.optimizer, steps, self.plan.model)
        steps = self.pace.schedule_steps(self._budget)
        return make_optimizer(self.spec.optimizer, steps, self.plan.model, self.pace.clock)

    @cached_property
    def tokenizer_name(self) -> str | None:
        """The name of the tokenizer that made the data's token ids.

        It is None if the data is already token ids and no tokenizer was named, since the default did not make them.
        """
        return self.architecture.origin.named_tokenizer or (BYTES if self.data.is_text else None)

    @cached_property
    def hints(self) -> dict[str, Any]:
        """Extra keys for an exported config, such as the special token ids and the longest sequence."""
        origin, config = self.architecture.origin, self.architecture.config
        tokenizer = origin.tokenizer
        # A classifier needs a padding id, since transformers finds a text's last token by it.
        pad = tokenizer.eos if tokenizer.pad is None and config.is_classifier else tokenizer.pad
        ids = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos, "pad_token_id": pad}
        hints: dict[str, Any] = {
            name: id for name, id in ids.items() if self.tokenizer_name and id is not None and id < config.vocab
        }
        hints |= {
            name: x for name, x in (origin.pretrained.hints if origin.pretrained else {}).items() if x is not None
        }
        if self.data.is_chat and (end := end_of_reply(tokenizer)) not in (ends := stated_ends(hints)):
            hints["eos_token_id"] = [end, *ends]
        hints |= {"headings": True} if self.data.is_chat and tokenizer.template is None else {}
        longest = max(self.spec.data.seq_len, hints.get("max_position_embeddings", 0))
        return hints | {"max_position_embeddings": longest}

    @cached_property
    def prompting(self) -> Prompting:
        """The encoder of eval.prompts and decoder of their continuations. It raises for a classifier."""
        tokenizer, chat = self.architecture.origin.tokenizer, self.data.is_chat
        if self.architecture.config.is_classifier:
            raise UserError("eval.prompts asks for text, and a classifier writes none. Remove it.")
        chat = tokenizer.template is not None if chat is None else chat
        return Prompting(tokenizer, chat, self.architecture.config.vocab, self.hints)

    @cached_property
    def hooks(self) -> dict[str, Callable[..., Any]]:
        named = self.spec.hooks.model_dump(exclude_none=True) if self.spec.hooks else {}
        return {moment: load_object(name) for moment, name in named.items()}

    def load_code(self) -> tuple[object, ...]:
        """Makes the optimizer and the hooks now, so that a mistake in them shows before any rank starts."""
        return self.optimizer, self.hooks

    def call_hook(self, moment: str, state: State, facts: dict[str, Any]) -> dict[str, float]:
        """Calls the user's hook for `moment`, if there is one, and returns the numbers that it gives for the log."""
        found = self.hooks[moment](state, facts) if moment in self.hooks else None
        return {str(name): float(x) for name, x in found.items()} if isinstance(found, Mapping) else {}

    def from_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0 only, and returns its result, or raises its error, on every rank."""
        return hosts(self.plan.mesh.size > 1).on_first(work)

    def make_step(self, donate: bool = True) -> Step:
        """Joins the other ranks and builds the training step. All ranks must call it."""
        train = self.spec.train
        world = join(self.plan.mesh, self.plan.backend, train.timeout)
        compiler = self.from_rank_zero(lambda: choose_compiler(train.compile, self.plan))
        return Step(self.plan, self.optimizer if self.is_training else None, world, compiler, donate, train.cuda_graphs)

    def first_state(self, step: Step) -> State:
        """Makes the state before step 1, from the spec's seed and starting weights."""
        return step.init(self.spec.seed, weights=self.architecture)

    def starting_weights(self, step: Step) -> State:
        """Makes the same state without the optimizer's part, which is enough for a forward pass."""
        return Step(step.plan, None, step.world, None, False).init(self.spec.seed, weights=self.architecture)

    def train_batch(self, step: int) -> Batch:
        """Returns the batch that follows `step` steps, or with train.overfit always one from the data's start."""
        start, data = 0 if self.spec.train.overfit else self.pace.rows_at(step), self.spec.data
        return self.data.train.batch(range(start, start + self.pace.batch_at(step)), self.spec.seed, data.shuffle)

    def largest_batch(self) -> Batch:
        """Returns a batch of the most rows that a step takes."""
        return self.train_batch(max(self.pace.ramp, key=lambda rung: rung[1])[0])

    def valid_batches(self) -> Iterator[Batch]:
        assert self.data.valid is not None
        return self.data.valid.once(self.batch, self.spec.eval.rows)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint, each under its spec key."""
        spec, model, lora = self.spec, describe(self.architecture.config), self.architecture.lora
        family = model.pop("family")
        return {
            "model.name": short_name(model.pop("name")) if "name" in model else family,
            "data.tokenizer": self.architecture.origin.tokenizer.identity,
            **{f"model.{key}": value for key, value in model.items()},
            "model.weights": spec.model.weights,
            "lora": lora is not None,
            **({f"lora.{key}": value for key, value in asdict(lora).items()} if lora else {}),
            "lora.weights": spec.lora.weights if spec.lora else None,
            "data.valid": spec.data.valid if isinstance(spec.data.valid, float) else None,
            "data.seq_len": spec.data.seq_len,
            "data.pack": spec.data.pack,
            "data.shuffle": spec.data.shuffle,
            "data.train": self.data.train.fingerprint,
            "seed": spec.seed,
            "train.trainable": [path for path, tensor in self.plan.tensors.items() if tensor.is_frozen],
            "objective.name": short_name(spec.objective.name) if spec.objective else None,
            "optimizer.name": short_name(name) if names_code(name := spec.optimizer.name) else name,
            "optimizer.groups": list(spec.optimizer.groups or ()),
            "optimizer.momentum": bool(spec.optimizer.momentum),
        }
