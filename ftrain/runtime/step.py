"""`init` and `step` for a Plan. One process, any mesh, eager, compiled and replayed all come through here."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ftrain.compiler.update import first_metrics
from ftrain.core import tree
from ftrain.core.state import State
from ftrain.core.tree import Tree
from ftrain.optim import Transform
from ftrain.plan.plan import Plan
from ftrain.runtime.executable import Executable
from ftrain.runtime.executor import Watch
from ftrain.runtime.forward_backward import Feed, ForwardBackward, Sums
from ftrain.runtime.graph_cache import Compiler, GraphCache
from ftrain.runtime.local_state import KeptCopies, LocalState
from ftrain.runtime.parameters import Parameters
from ftrain.runtime.replay import Replayer
from ftrain.runtime.taps import Taps, with_logits
from ftrain.runtime.updater import Updater
from ftrain.runtime.world import World, local

Method = TypeVar("Method", bound=Callable[..., Any])


def _computes(method: Method) -> Method:
    @wraps(method)
    def computing(self: "Step", *arguments: Any, **keywords: Any) -> Any:
        # What a step makes outlives the call, and tensors made in inference mode could not be written later.
        with torch.inference_mode(False), torch.no_grad(), self.plan.backend.computing():
            return method(self, *arguments, **keywords)

    return cast(Method, computing)


class Step:
    """`state = step(state, batch)`. Graphs are made at the first batch of each shape."""

    def __init__(
        self,
        plan: Plan,
        optimizer: Transform,
        world: World,
        compiler: Compiler | None,
        donate: bool,
        cuda_graphs: bool | str = "auto",
    ) -> None:
        self.plan, self.optimizer, self.world, self.donate = plan, optimizer, world, donate
        self.compiler, self._run = compiler, GraphCache(compiler)
        self.parameters, self.passes = Parameters(plan, world), ForwardBackward(plan, world, self._run)
        self._updater = Updater(plan, optimizer, world, self._run)
        self._replay = Replayer(world, cuda_graphs, compiler == "inductor")
        self._copies: KeptCopies | None = None
        self._scratch: LocalState | None = None
        plan.backend.settle(plan.mesh.size, plan.reshard)

    @torch.no_grad()
    def init(self, seed: int = 0, params: Tree[Tensor] | None = None) -> State:
        """The state before step 1. `params`, whole or as a state has them, are copied in place of random ones."""
        own = self.parameters
        return self.start(seed, own.seeded(own.blank(), seed) if params is None else own.adopted(params))

    @torch.no_grad()
    def start(self, seed: int, params: Tree[Tensor]) -> State:
        """The state that takes over `params`, which come from `parameters.blank()`."""
        metrics = {name: torch.full((), x, device=self.world.device) for name, x in first_metrics(self.plan).items()}
        return State(params, self._updater.init(self.parameters.stored(params), seed), 0, metrics, seed)

    @_computes
    def __call__(self, state: State, batch: Tree) -> State:
        may_be_fresh = self._copies is not None and self._copies.may_be_of(state)
        params, opt, feed = state.params, state.opt, self.passes.feed(state, batch, train=True)
        held, program = self._held(params, opt), self._updater.program(feed.executable.terms, self.donate)
        feed = replace(feed, inputs=feed.inputs | self._updater.inputs(program, state))
        copies = self._kept_copies(feed.executable)
        copies.bring_up_to(params, held, may_be_fresh)

        def work(feed: Feed, own: LocalState, target: Callable[[], LocalState]) -> Sums:
            sums = self.passes.run(feed, own.params, self._scale(feed.inputs["counters"]), kept=copies.stacks)
            return self._updater.apply(program, target(), feed.inputs, *sums, copies.by_path)

        # A pure step copies the state only when the activations are gone, unless a recording needs it in one place.
        target = cache(lambda: self._writable(state, held))
        if not self._replay.suits(feed.executable, lambda: sum(x.nbytes for x in held.written) * (not self.donate)):
            self._scratch, metrics = None, work(feed, held, target)
        elif self.donate:
            metrics = self._replay(feed, held.tensors, lambda feed: work(feed, held, target))
        else:
            held = self._scratch = held.copied(into=self._scratch)
            metrics = self._replay(feed, held.tensors, lambda feed: work(feed, held, lambda: held))
        following = State(*self._placed(params, opt, target()), state.step + 1, metrics, state.seed)
        copies.note(following)
        return following

    @_computes
    def value_and_grad(self, state: State, batch: Tree, watch: Watch | None = None) -> tuple[Sums, Tree[Tensor]]:
        """The step's first half: the loss's means with their "count", and the mean loss's gradients."""
        scale, stored = self._scale(self._updater.counters(state)), self.parameters.stored(state.params)
        totals, sums = self.passes.run(self.passes.feed(state, batch, train=True), stored, scale, watch)
        count = torch.where(totals["count"] > 0, totals["count"], 1)
        means = {name: total if name == "count" else total / count for name, total in totals.items()}
        return means, self.parameters.placed_gradients({path: x / (count * scale) for path, x in sums.items()})

    @_computes
    def update(self, state: State, grads: Tree[Tensor], metrics: Mapping[str, Tensor] | None = None) -> State:
        """The step's second half: the optimizer, on any gradients shaped like those of `value_and_grad`."""
        inputs = self._updater.inputs(program := self._updater.program({"count": ()}), state)
        scale, parts = self._scale(inputs["counters"]), self.parameters.local_gradients(grads)
        gradients = {path: (x * scale).to(self.plan.precision.storage) for path, x in parts.items()}
        params, opt = state.params, state.opt
        target = self._writable(state, self._held(params, opt))
        own = self._updater.apply(program, target, inputs, {"count": torch.ones_like(scale)}, gradients, {})
        given = {name: torch.as_tensor(x, device=self.world.device).float() for name, x in (metrics or {}).items()}
        every = {"loss": torch.full_like(scale, torch.nan), **own, **given}
        return State(*self._placed(params, opt, target), state.step + 1, every, state.seed)

    @_computes
    def evaluate(self, state: State, batch: Tree) -> Sums:
        """The batch's sums, "loss" and "count" among them, with no dropout and no gradient."""
        stored, feed = self.parameters.stored(state.params), self.passes.feed(state, batch, train=False)

        def work(feed: Feed) -> Sums:
            return self.passes.run(feed, stored, None)[0]

        return self._replay(feed, list(stored.values()), work) if self._replay.suits(feed.executable) else work(feed)

    def activations(self, state: State, batch: Tree, piece: int = -1) -> Tree[Tensor]:
        """What enters a piece, by default the last, with no dropout. It is placed as a batch."""
        return self._entering(self.passes, state, batch, range(len(self.plan.reads))[piece])

    def logits(self, state: State, batch: Tree) -> Tensor:
        """Those under the model's `nn.cross_entropy` or `nn.classify`, placed as a batch."""
        return self._entering(self._logit_passes, state, batch, len(self.plan.reads))

    @_computes
    def _entering(self, passes: ForwardBackward, state: State, batch: Tree, piece: int) -> Tree[Tensor]:
        taps = Taps(passes, lambda index, gradient: index == piece)
        passes.run(passes.feed(state, batch, train=False), self.parameters.stored(state.params), None, taps)
        return taps.placed(piece, gradient=False)

    @cached_property
    def _logit_passes(self) -> ForwardBackward:
        return ForwardBackward(with_logits(self.plan), self.world, self._run)

    def _held(self, params: Tree[Tensor], opt: Tree[Tensor]) -> LocalState:
        stored, tensors = self.parameters.stored(params), self.plan.tensors
        trained = {path: stored.pop(path) for path in list(stored) if tensors[path].trainable}
        return LocalState(trained, stored, {path: local(x) for path, x in tree.flatten(opt, "opt").items()})

    def _writable(self, state: State, held: LocalState) -> LocalState:
        """The tensors that become the next state's."""
        if not self.donate:
            return held.copied()
        state.donate()
        return held

    def _placed(self, params: Tree[Tensor], opt: Tree[Tensor], held: LocalState) -> tuple[Tree[Tensor], Tree[Tensor]]:
        """Trees like `params` and `opt` that have the tensors of `held`."""
        if self.donate:
            return params, opt
        moments = tree.map_with_path(lambda p, s: self.world.placed(held.opt[p], s), self._updater.slots, prefix="opt")
        return self.parameters.replaced(params, held.trained), moments

    def _kept_copies(self, executable: Executable) -> KeptCopies:
        """Laid out for the first batch. A pure step may be given any state next, so it keeps none."""
        if self._copies is None:
            stacks = (each for bucket in executable.bucket_stacks for each in bucket if self.donate)
            self._copies = KeptCopies(self.plan, self.world, stacks)
        return self._copies

    def _scale(self, counters: Sums) -> Tensor:
        """What the loss is multiplied by before it is differentiated."""
        return counters["loss_scale"] if "loss_scale" in counters else torch.ones((), device=self.world.device)
