"""What kernels are compared with."""

import torch


def with_gradients(fn, inputs, dy):
    y = fn(*inputs)
    return y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))


def attention_by_definition(q, k, v, spans, options):
    causal, window, documents = options.causal, options.window, options.documents
    at, length = torch.tensor([position for span in spans for position in span]), k.shape[1]
    behind = at[:, None] - torch.arange(length)
    seen = ((behind >= 0) | (not causal)) & (behind < (window or length))
    if options.ends is not None:
        seen = (behind >= 0) & (at[:, None] < options.ends[:, None, None, :])
        seen = seen & (seen.flip(-1).cumsum(-1).flip(-1) <= (window or length))
    if documents is not None:
        seen = seen & (documents[:, None, at, None] == documents[:, None, None, :])
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (options.scale or q.shape[3] ** -0.5)
    scores = options.cap * torch.tanh(scores / options.cap) if options.cap else scores
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)
