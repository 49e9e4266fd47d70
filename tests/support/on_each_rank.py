"""What tests run on pooled ranks, other than a plain training run."""

import json
import math
import random

import psutil
import torch
import torch.distributed as dist

import ftrain as ft
from ftrain.backends.collectives import Group
from ftrain.backends.cpu.send_receive import SendReceiveGroup
from ftrain.core.box import Box
from ftrain.runtime import buckets
from ftrain.runtime.hosts import hosts
from tests.support.outside import imported
from tests.support.parity import whole_tensors


def trained(case):
    init, step = case.compile()
    state = init(seed=1)
    for number in range(case.steps):
        state = step(state, case.batch(number))
    return state


def starting_weights(case):
    return whole_tensors(case.compile()[0](seed=1).params)


def local_norm_weights(case):
    params = ft.tree.flatten(trained(case).params)
    return {path: x.to_local().tolist() for path, x in params.items() if ft.tree.matches(path, ["*norm*", "*o_bias"])}


def local_sizes(case):
    return {path: x.to_local().numel() for path, x in ft.tree.flatten(trained(case)).items() if hasattr(x, "to_local")}


def loss_with_zero_head(case):
    params = case.model().init()
    params["head"].zero_()
    init, step = case.compile()
    return float(step(init(params=params), case.batch(0)).metrics["loss"])


def refusal(fn, *args):
    try:
        fn(*args)
    except ft.UserError as error:
        return str(error)


def step_on_own_batch(case):
    init, step = case.compile()
    step(init(), case.batch(dist.get_rank()))


def losses_plain_and_placed(case):
    init, step = case.compile()
    mesh, batch, state = ft.mesh(**case.mesh), case.batch(0), init()
    own = {name: x.chunk(mesh.data_ranks)[ft.data_rank(mesh)] for name, x in batch.items()}
    return [float(step(state, each).metrics["loss"]) for each in (batch, ft.place(own, mesh))]


def save_trained(case, folder):
    ft.save(trained(case), folder)


def load_and_save(case, source, target):
    ft.save(ft.load(source, like=case.compile()[0](seed=9)), target)


def generated(case, prompt, **options):
    init, step = case.compile()
    return list(ft.generate(step, init(seed=1), prompt, 6, **options))


def loss_before_and_after_editing_a_neighbour(case):
    """Only the second of three documents has targets."""
    init, step = case.compile()
    state, batch, places = init(seed=1), case.batch(0), torch.arange(case.length)
    losses = []
    for shift, tokens in ((0, batch["tokens"]), (2, batch["tokens"].flip(0))):
        documents = (places >= 3 + shift).long() + (places >= 11 + shift)
        own = {name: x.roll(shift, 1) for name, x in batch.items()}
        edited = {
            "tokens": torch.where(documents == 1, own["tokens"], tokens),
            "targets": torch.where(documents == 1, own["targets"], -100),
            "documents": documents.expand_as(tokens),
        }
        losses.append(float(step(state, edited).metrics["loss"]))
    return losses


def llmc_losses(source, data_file, mesh):
    data = json.loads(data_file.read_text())
    model, params = imported(source)
    settings = data["adamw"]
    optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(data["clip"]), ft.optim.adamw(**settings))
    init, step = ft.compile(model, optimizer, mesh=ft.mesh(**mesh), compile=False, donate=True, device="cpu")
    state, tokens, losses = init(params=params), torch.tensor(data["tokens"]), []
    del params
    batch = {"tokens": tokens[:-1].view(data["batch"], -1), "targets": tokens[1:].view(data["batch"], -1)}
    for _ in data["losses"]:
        state = step(state, batch)
        losses.append(float(state.metrics["loss"]))
    return losses


def skip_a_poisoned_step(mesh):
    """Only one rank's rows hold the infinity."""
    model = ft.Model.from_loss(
        {"w": ft.Param(out=4, embed=6)},
        lambda p, batch: (ft.nn.linear(batch["x"], p["w"]).square().sum(), len(batch["x"])),
    )
    init, step = ft.compile(model, ft.optim.adamw(0.1), mesh=ft.mesh(**mesh), compile=False, device="cpu")
    x = torch.ones(4, 6)
    before = step(init(), {"x": x})
    after = step(before, {"x": x.index_fill(0, torch.tensor([3]), torch.inf)})
    same = all(
        (a == b).all()
        for a, b in zip(*(whole_tensors([s.params, s.opt]).values() for s in (before, after)), strict=True)
    )
    counts = [
        [int(s.metrics[name]) for name in ("skipped", "skipped_in_a_row")] for s in (after, step(after, {"x": x}))
    ]
    return same, after.step, counts


def through_buckets(swaps):
    """What a gather, a scatter and a sum give, each beside what it should."""
    index, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    group, r = (SendReceiveGroup if swaps else Group)(torch.distributed.group.WORLD.group_name, size), random.Random(0)
    shapes = {str(n): [r.randint(1, 9) for _ in range(r.randint(1, 3))] for n in range(12)}
    wholes = {path: torch.arange(1.0, 1 + math.prod(shape)).view(shape) for path, shape in shapes.items()}
    dims = {path: r.randrange(len(shape)) for path, shape in shapes.items()}
    shards = {path: x[Box.whole(x.shape).chunk(dims[path], size, index).slices] for path, x in wholes.items()}
    gathered, scattered, summed = ({path: x * index for path, x in wholes.items()} for _ in range(3))
    buckets.finish(buckets.all_gather(shards, dims, gathered, group, index))
    buckets.finish(buckets.reduce_scatter(scattered, dims, group, index))
    buckets.finish(buckets.all_reduce(summed, list(summed), group))
    total = sum(range(size))
    checks = (gathered, wholes, 1), (scattered, shards, total), (summed, wholes, total)
    return [
        (found[path].tolist(), (x * times).tolist())
        for found, expected, times in checks
        for path, x in expected.items()
    ]


def scalar_saved_and_loaded(folder):
    first = ft.Piece(lambda p, x, batch, key: ft.nn.linear(batch["x"], p), "w")
    last = ft.Piece(lambda p, x, batch, key: ((x * p).square().sum(), len(x)), "scale")
    model = ft.Model({"w": ft.Param(mlp=4, embed=3), "scale": ft.Param(1.0)}, [first, last])
    init, step = ft.compile(model, ft.optim.sgd(0.1, weight_decay=1.0), mesh=ft.mesh(pp=2), compile=False)
    ft.save(state := step(init(), {"x": torch.ones(4, 3)}), folder)
    return [float(ft.whole(each.params)["scale"]) for each in (state, ft.load(folder, like=init()))]


def talk_and_count_connections():
    def connections():
        return sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections("tcp"))

    before, ranks = connections(), hosts(purpose="test")
    heard = ranks.broadcast(ranks.rank + 5), ranks.largest(ranks.rank, -ranks.rank), ranks.ask_first(ranks.rank, str)
    failure = ranks.attempt(lambda: 1 / (ranks.rank - 6))[1]
    # A rank that left would close its connections.
    return heard, type(failure), ranks.largest(connections() - before)


def sampled(case):
    """The ids and log-probabilities of several texts, and in one process, what a training pass gives those ids."""
    init, step = case.compile()
    state, prompts = init(seed=1), [[1, 2, 3], [4], list(range(17)), [5, 5], [6] * 7]
    found = ft.sample(step, state, prompts, 7, 0.1, seed=3, stop=range(0, 30, 4), batch=2)
    scored = []
    for prompt, each in zip(prompts, found, strict=True) if case.ranks == 1 else ():
        row = torch.tensor([(prompt + each.ids + [0] * 25)[:25]])
        log_probs = step.log_probs(state, {"tokens": row[:, :-1], "targets": row[:, 1:]})
        scored += log_probs[0, len(prompt) - 1 :][: len(each.ids)].tolist()
    return [each.ids for each in found], [x for each in found for x in each.log_probs], scored
