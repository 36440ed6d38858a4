"""Scripted replies, and tools and environments as someone would write them for TRL."""

import gc
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import kit

from puretune import decoding

TOOLS = (kit.ROOT / "examples/tools.jinja").read_text()
THEIRS = """
import asyncio
seen = []

def add(a: int, b: int = 1) -> int:
    '''Add.

    Args:
        a: One.
        b: Two.
    '''
    return a + b

async def echo(code: str) -> str:
    '''Echo.

    Args:
        code: It.
    '''
    await asyncio.sleep(0)
    return repr(code)

class Counter:
    def reset(self, goal, **row):
        self.count, self.goal = 0, goal
        seen.append(sorted(row))
        return f" to {goal}"

    def bump(self, by: int) -> dict:
        '''Bump.

        Args:
            by: So much.
        '''
        self.count += 12 // by
        return {"count": self.count}

    @property
    def done(self):
        return self.count == self.goal

    def get_reward(self):
        return self.count / self.goal

class Mute:
    def reset(self, **row):
        seen.append(sorted(row))

    async def wait(self) -> str:
        '''Wait.'''
        return "waited"

BOTH = {"counter": Counter, "mute": lambda: Mute()}

def spy(prompts, completions, completion_ids, environments=None, **others):
    states = [vars(one).copy() for one in environments or []]
    seen.append([prompts, completions, completion_ids, states])
    return [float(len(ids) % 7) for ids in completion_ids]
"""


def call(name, /, **arguments):
    """As Qwen 2.5 writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(monkeypatch, *episodes, source="source"):
    """The sampler gives a group's i-th episode the i-th list's replies in turn, and then "end". Returns its contexts.

    A reply that ends in "..." is cut off.
    """
    tokenizer, contexts = kit.tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json"), []

    def sample(net, params, prompts, seeds, stops, *others):
        contexts.append([tokenizer.decode(prompt, skip_special_tokens=False) for prompt in prompts])
        replies = []
        for *_, index, turn in seeds:
            text = [*episodes[index % len(episodes)], *["end"] * 9][turn]
            ids = tokenizer.encode(text).ids
            ids += [] if text.endswith("...") or ids[-1] in stops else stops[:1]
            replies.append(decoding.Reply(ids, [0.0] * len(ids), not text.endswith("...")))
        return replies

    monkeypatch.setattr(decoding, "sample", sample)
    return contexts


def write(text, name="mine.py"):
    Path(name).write_text(text)


def held():
    """This process's threads, sockets and signal handlers."""
    sockets = {path.resolve().name for path in Path("/proc/self/fd").iterdir() if path.is_socket()}
    handlers = {(number, signal.getsignal(number)) for number in signal.valid_signals()}
    return {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__} | sockets | handlers


def assert_holds_only(before):
    gc.collect()  # clients that the test's own functions did not close
    assert held() - before == set()


def while_serving(visit, model, **options):
    """Call `visit(base_url)` in a thread while this one runs sample.py --serve, and then end that with Ctrl-C."""
    import sample

    def begin(notice):
        visits.append(pool.submit(visit, notice.split()[-1]))
        visits[0].add_done_callback(lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    visits = []
    with ThreadPoolExecutor(1) as pool, mock.patch("puretune.talk.serving.say", begin), suppress(KeyboardInterrupt):
        sample.run(str(model), **{"serve": 0} | options)
    return visits[0].result()
