"""Replies held to a full pass with no cache, and conversations that a template rewrites."""

import numpy as np
import torch

import grad
import pack
from puretune import decoding

STOPS = [2, *range(280, 301)]


def full_pass(net, params, prompt, reply, temperature=1.0):
    """The log-probabilities of a reply, on the CPU."""
    ids = np.array([*prompt, *reply.ids])
    row = pack.Row([pack.Tokens(ids, np.arange(len(ids)) >= len(prompt))], numbers={"temperature": temperature})
    return grad.forward(net.stages, params, pack.pack([row], reach=net.arch.reach))


def assert_as_the_full_pass(net, params, prompts, replies, tolerance=2e-4):
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = full_pass(net, params, prompt, reply)
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, rtol=tolerance, atol=tolerance)


def tree_of_prompts(seed):
    """An opening that most share, examples that some do, groups, a prompt that starts another, and a lone one."""
    random = np.random.RandomState(seed)

    def text(most):
        return random.randint(3, 200, random.randint(1, most)).tolist()

    opening, examples = text(40), [text(50), text(50)]
    prompts = [text(5), opening]
    for _ in range(3):
        prompts += [opening + examples[random.randint(2)] + text(45)] * random.randint(1, 4)
    return prompts


def counting_tokens(net):
    """The model, and for each pass through it (whether it decodes, its tokens)."""
    first, passes = net.stages[0], []

    def embed(p, x, batch):
        passes.append(("decoding" in batch, len(batch["tokens"])))
        return first.fn(p, x, batch)

    embed.traits = first.fn.func.traits
    return net._replace(stages=[first._replace(fn=embed), *net.stages[1:]]), passes


def converse(net, params, prompts, config, rewritten=0, turns=3, **how):
    """Each turn's prompts and replies. The last `rewritten` tokens of a prompt change once its reply is there."""
    history = []
    with decoding.session(net, has_turns=True) as net:
        for turn in range(turns):
            seeds = [[turn, i] for i in range(len(prompts))]
            replies = decoding.sample(net, params, prompts, seeds, STOPS, config, **how)
            history.append((prompts, replies))
            prompts = [
                [*prompt[: max(len(prompt) - rewritten, 0)], *reply.ids, *range(5 + i, 10 + i)]
                for i, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
                if i != turn + 2  # one has ended
            ]
    return history
