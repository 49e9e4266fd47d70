"""`init` and `step` for a Plan. One process, any mesh, eager, compiled and replayed all come through here."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cache, cached_property, wraps
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from ftrain.compiler.treewise import TreeProgram
from ftrain.compiler.update import first_metrics
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.placements import local
from ftrain.core.result import STATISTICS, is_averaged
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.objectives.targets import logits_in, score
from ftrain.optim import Transform
from ftrain.plan.plan import Plan
from ftrain.primitives.logits import Logits
from ftrain.runtime.executable import Executable
from ftrain.runtime.executor import Watch
from ftrain.runtime.forward_backward import Feed, ForwardBackward, Sums
from ftrain.runtime.graph_cache import Compiler, GraphCache
from ftrain.runtime.local_state import KeptCopies, LocalState
from ftrain.runtime.parameters import Parameters
from ftrain.runtime.replay import Replayer
from ftrain.runtime.taps import Taps
from ftrain.runtime.updater import Updater
from ftrain.runtime.world import World


def _computes[Method: Callable[..., Any]](method: Method) -> Method:
    @wraps(method)
    def computing(self: "Step", *arguments: Any, **keywords: Any) -> Any:
        # What a step makes outlives the call, and tensors made in inference mode could not be written later.
        with torch.inference_mode(False), torch.no_grad(), self.plan.backend.computing():
            return method(self, *arguments, **keywords)

    return cast(Method, computing)


class StartingWeights(Protocol):
    """A source of starting weights outside the model, such as the files that `ft.pretrained` opens."""

    def fill(self, params: Mapping[str, Tensor]) -> Container[str]:
        """Writes this rank's part of each tensor that it has, and returns the paths of those."""


class Step:
    """A compiled training step, as `ft.compile` returns it. On a mesh, all ranks make the same calls.

    Graphs are made at the first batch of each shape. A batch is a tree of tensors whose first dimension is the rows.
    """

    def __init__(
        self,
        plan: Plan,
        optimizer: Transform | None,
        world: World,
        compiler: Compiler | None,
        donate: bool,
        cuda_graphs: bool | str = "auto",
    ) -> None:
        if optimizer and not any(tensor.trainable for tensor in plan.tensors.values()):
            raise UserError("trainable names no parameter that has a gradient. Name some, or give no optimizer.")
        self.plan, self.optimizer, self.world, self.donate = plan, optimizer, world, donate
        self.compiler, self.graphs, self.cuda_graphs = compiler, GraphCache(compiler), cuda_graphs
        self.parameters, self.passes = Parameters(plan, world), ForwardBackward(plan, world, self.graphs)
        # Eager training is for debugging, while inference is eager to spare the wait for a compiler.
        is_eager_inference = compiler is None and optimizer is None
        self._replay = Replayer(world, cuda_graphs, by_default=compiler == "inductor" or is_eager_inference)
        self._copies: KeptCopies | None = None
        self._scratch: LocalState | None = None
        plan.backend.settle(plan.mesh.size, plan.reshard)

    @torch.no_grad()
    def init(self, seed: int = 0, params: Tree[Tensor] | None = None, weights: StartingWeights | None = None) -> State:
        """Makes the state before step 1. No rank holds more than its own part at any time.

        Args:
            seed: Decides the starting weights, and all later dropout.
            params: Tensors to start from in place of random ones, whole or as a state has them. They are copied.
            weights: What `ft.pretrained` gave. Tensors that it lacks, such as LoRA's factors, start from the seed.

        Returns:
            The state.
        """
        own = self.parameters
        if params is not None and weights is not None:
            raise UserError("init() takes params or weights, and was given both. Leave one out.")
        if params is not None:
            return self.start(seed, own.adopted(params))
        params = own.blank()
        return self.start(seed, own.seeded(params, seed, but=weights.fill(tree.flatten(params)) if weights else ()))

    @torch.no_grad()
    def start(self, seed: int, params: Tree[Tensor]) -> State:
        """Makes the state before step 1 around `params`, which come from `parameters.blank()` and are not copied."""
        metrics = {name: torch.full((), x, device=self.world.device) for name, x in first_metrics(self.plan).items()}
        opt = self._updater.init(self.parameters.stored(params), seed) if self.optimizer else {}
        return State(params, opt, 0, metrics, seed)

    @_computes
    def __call__(self, state: State, batch: Tree) -> State:
        """Trains on one batch.

        Args:
            state: The state to go on from. With `donate=True`, its tensors cannot be read afterwards.
            batch: A tree of tensors, each [batch, ...]: the same global batch on every rank, or one from `ft.place`.

        Returns:
            The next state, whose `metrics` describe this step.
        """
        may_be_fresh = self._copies is not None and self._copies.may_be_of(state)
        params, opt, feed = state.params, state.opt, self.passes.feed(state, batch, train=True)
        held, program = self._held(params, opt), self.update_program(feed.executable.terms)
        feed = replace(feed, inputs=feed.inputs | self._updater.inputs(program, state))
        copies = self._kept_copies(feed.executable)
        copies.bring_up_to(params, held, may_be_fresh)

        def work(feed: Feed, own: LocalState, target: Callable[[], LocalState]) -> Sums:
            sums = self.passes.run(feed, own.params, self._scale(feed.inputs["counters"]), kept=copies.stacks)
            return self._updater.apply(program, target(), feed.inputs, *sums, copies.by_path)

        # A pure step copies the state only when the activations are gone, unless a CUDA graph needs it in one place.
        target = cache(lambda: self._writable(state, held))
        label = f"step {state.step + 1}"
        if not self._replay.suits(feed.executable, lambda: sum(x.nbytes for x in held.written) * (not self.donate)):
            self._scratch, metrics = None, work(feed, held, target)
        elif self.donate:
            metrics = self._replay(feed, held.tensors, lambda feed: work(feed, held, target), label)
        else:
            held = self._scratch = held.copied(into=self._scratch)
            metrics = self._replay(feed, held.tensors, lambda feed: work(feed, held, lambda: held), label)
        following = State(*self._placed(params, opt, target()), state.step + 1, metrics, state.seed)
        copies.note(following)
        return following

    @_computes
    def value_and_grad(self, state: State, batch: Tree, watch: Watch | None = None) -> tuple[Sums, Tree[Tensor]]:
        """Runs the step's first half, the forward and backward passes.

        Args:
            state: Is left as it is.
            batch: As for a step.
            watch: Is shown what passes between the pieces.

        Returns:
            The batch's means by name, with their "count"; and the gradients of the mean loss, added losses included,
            as a tree like `state.params` with None for what is frozen.
        """
        scale, stored = self._scale(state.metrics), self.parameters.stored(state.params)
        totals, sums = self.passes.run(self.passes.feed(state, batch, train=True), stored, scale, watch)
        count = torch.where(totals["count"] > 0, totals["count"], 1)
        means = {name: total / count if is_averaged(name) else total for name, total in totals.items()}
        return means, self.parameters.placed_gradients({path: x / (count * scale) for path, x in sums.items()})

    @_computes
    def update(self, state: State, grads: Tree[Tensor], metrics: Mapping[str, Tensor] | None = None) -> State:
        """Runs the step's second half, the optimizer.

        Args:
            state: The state to go on from.
            grads: Any tree shaped like the gradients of `value_and_grad`.
            metrics: What `value_and_grad` gave with them. A model whose parameters have update rules needs these.

        Returns:
            The next state.
        """
        given = {name: torch.as_tensor(x, device=self.world.device).float() for name, x in (metrics or {}).items()}
        totals = {name: given.pop(name) for name in list(given) if name.startswith(STATISTICS)}
        totals["count"] = torch.ones((), device=self.world.device)
        program = self._updater.program({name: tuple(x.shape) for name, x in totals.items()})
        inputs = self._updater.inputs(program, state)
        scale, parts = self._scale(inputs["counters"]), self.parameters.local_gradients(grads)
        gradients = {path: (x * scale).to(self.plan.precision.storage) for path, x in parts.items()}
        params, opt = state.params, state.opt
        target = self._writable(state, self._held(params, opt))
        own = self._updater.apply(program, target, inputs, totals, gradients, {})
        every = {"loss": torch.full_like(scale, torch.nan), **own, **given}
        return State(*self._placed(params, opt, target), state.step + 1, every, state.seed)

    @_computes
    def evaluate(self, state: State, batch: Tree) -> Sums:
        """Runs the forward pass on a batch, with no dropout and no gradient.

        Args:
            state: Gives the weights.
            batch: As for a step.

        Returns:
            The batch's sums by name, among them the scalars "loss" and "count", whose ratio is the mean loss.
        """
        stored, feed = self.parameters.stored(state.params), self.passes.feed(state, batch, train=False)

        def work(feed: Feed) -> Sums:
            return self.passes.run(feed, stored, None)[0]

        # A graph's memory is closed to other work, so by default it waits until training has shown what it needs.
        is_yet_to_train = self.optimizer is not None and self._copies is None and self.cuda_graphs == "auto"
        if is_yet_to_train or not self._replay.suits(feed.executable):
            return work(feed)
        return self._replay(feed, list(stored.values()), work, f"an evaluation at step {state.step}")

    def activations(self, state: State, batch: Tree, piece: int = -1) -> Tree[Tensor]:
        """Computes the input of one piece, with no dropout.

        Args:
            state: Gives the weights.
            batch: As for a step.
            piece: The index of the piece, by default the last.

        Returns:
            A tree of tensors, each [batch, ...], and on a mesh split by rows like a batch from `ft.place`.
        """
        return self._entering(self.passes, state, batch, range(len(self.plan.reads))[piece])

    def logits(self, state: State, batch: Tree) -> Tensor:
        """Computes the model's logits, with no dropout.

        Args:
            state: Gives the weights.
            batch: As for a step, but it needs no targets.

        Returns:
            The logits, such as [batch, seq, vocab], on a mesh split by rows like a batch from `ft.place`.
        """
        return cast(Tensor, logits_in(self.outputs(state, batch)))

    def outputs(self, state: State, batch: Tree) -> Tree[Tensor]:
        """Computes the model's outputs, which are what its objective would get, with no dropout.

        Args:
            state: Gives the weights.
            batch: As for a step, but it needs no targets.

        Returns:
            A tree of tensors, each [batch, ...], with any `Logits` computed. On a mesh they are split by rows.
        """
        return self._entering(self._output_passes, state, batch, len(self.plan.reads))

    def log_probs(self, state: State, batch: Tree) -> Tensor:
        """Returns [batch, seq], the log-probability of each of the batch's targets, without holding all logits."""
        return cast(Tensor, self._entering(self._log_prob_passes, state, batch, len(self.plan.reads)))

    @torch.no_grad()
    def update_program(self, terms: Mapping[str, tuple[int, ...]]) -> TreeProgram:
        """Returns the traced update of a step whose loss has sums of these shapes. It allocates nothing."""
        return self._updater.program(terms, writes_copies=self.donate)

    @_computes
    def _entering(self, passes: ForwardBackward, state: State, batch: Tree, piece: int) -> Tree[Tensor]:
        taps = Taps(passes, lambda index, gradient: index == piece)
        passes.run(passes.feed(state, batch, train=False), self.parameters.stored(state.params), None, taps)
        return taps.placed(piece, gradient=False)

    @cached_property
    def _output_passes(self) -> ForwardBackward:
        def computed(outputs: Tree, batch: Tree) -> Tree:
            return tree.map(lambda each: each.dense() if isinstance(each, Logits) else each, outputs)

        return ForwardBackward(self.plan.ending_in(computed), self.world, self.graphs)

    @cached_property
    def _log_prob_passes(self) -> ForwardBackward:
        plan = self.plan.ending_in(lambda outputs, batch: score(outputs, batch["targets"]).log_probs)
        return ForwardBackward(plan, self.world, self.graphs)

    @cached_property
    def _updater(self) -> Updater:
        if self.optimizer is None:
            raise UserError("This step was compiled without an optimizer, so it cannot train. Give ft.compile one.")
        return Updater(self.plan, self.optimizer, self.world, self.graphs)

    def _held(self, params: Tree[Tensor], opt: Tree[Tensor]) -> LocalState:
        stored, tensors = self.parameters.stored(params), self.plan.tensors
        trained = {path: stored.pop(path) for path in list(stored) if not tensors[path].is_frozen}
        return LocalState(trained, stored, {path: local(x) for path, x in tree.flatten(opt, "opt").items()})

    def _writable(self, state: State, held: LocalState) -> LocalState:
        """Returns the tensors that become the next state's: those of `state` if it is donated, and else copies."""
        if not self.donate:
            return held.copied()
        state.donate()
        return held

    def _placed(self, params: Tree[Tensor], opt: Tree[Tensor], held: LocalState) -> tuple[Tree[Tensor], Tree[Tensor]]:
        """Returns trees like `params` and `opt` that have the tensors of `held`."""
        if self.donate:
            return params, opt
        moments = tree.map_with_path(lambda p, s: self.world.placed(held.opt[p], s), self._updater.slots, prefix="opt")
        return self.parameters.replaced(params, held.trained), moments

    def _kept_copies(self, executable: Executable) -> KeptCopies:
        """Returns the compute copies that last between steps, stacked as the first batch needs them.

        Without donation there are none, since the next call may be given any state.
        """
        if self._copies is None:
            stacks = (each for bucket in executable.bucket_stacks for each in bucket if self.donate)
            self._copies = KeptCopies(self.plan, self.world, stacks)
        return self._copies

    def _scale(self, counters: Sums) -> Tensor:
        """Returns what the loss is multiplied by before it is differentiated."""
        first = first_metrics(self.plan).get("loss_scale")
        if first and "loss_scale" in counters:
            return counters["loss_scale"]
        return torch.full((), first or 1.0, device=self.world.device)
