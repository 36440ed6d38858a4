"""A conversation: each line of the input is a turn. Only replies go to the output; notices go to stderr."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from layers.pictures import Pictures
from puretune.talk.speaker import Speaker, prompt_of, speak
from puretune.template import Chat, Message
from safeio import UserError, warn


def _lines() -> Iterator[str]:
    at_a_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_a_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing)
        print("Type a message and press Enter. Ctrl-D or Ctrl-C ends the conversation.", file=sys.stderr)
    while True:
        try:
            line = input("\n> " if at_a_terminal else "")
        except EOFError:
            print(end="\n" * at_a_terminal)
            return
        except UnicodeDecodeError:
            raise UserError("the input is not UTF-8 text") from None
        if line.lstrip("\ufeff").strip():
            yield line.lstrip("\ufeff").removesuffix("\r")


def _fitted(speaker: Speaker, turns: list[Message], images: Sequence[str]) -> tuple[list[Message], list[int], Pictures]:
    """The newest turns that leave room for a reply, or else the last alone; and their prompt."""
    context = speaker.model.context
    longest = context - min(speaker.config.max_new_tokens, context // 2)
    while True:
        ids, pictures = prompt_of(speaker.model, turns, images)
        if len(ids) <= longest or len(turns) == 1:
            return turns, ids, pictures
        turns = turns[2:]


def _remembered(chat: Chat, reply: str) -> Message:
    """The reply as a turn. gpt-oss's template refuses its own channel marks, so it gets what follows the last."""
    try:
        chat.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}])
    except UserError:
        for token in chat.tokenizer.get_added_tokens_decoder().values():
            reply = reply.rpartition(token.content)[2] if token.special else reply
    return {"role": "assistant", "content": reply}


def _take_turns(speaker: Speaker, images: Sequence[str]) -> None:
    context = speaker.model.context
    history: list[Message] = []
    for turn, line in enumerate(_lines()):
        kept, ids, pictures = _fitted(speaker, [*history, {"role": "user", "content": line}], images)
        if len(ids) >= context:
            warn(f"that message is left out: it makes {len(ids):,} tokens, and the model's context holds {context:,}")
            continue
        forgotten = (len(history) + 1 - len(kept)) // 2
        if forgotten:
            warn(f"the context of {context:,} tokens is full, so the oldest {forgotten} exchange(s) are forgotten")
        reply, has_stopped = speak(speaker, ids, pictures, turn)
        if not has_stopped:
            is_full = len(ids) + speaker.config.max_new_tokens > context
            warn(f"the reply was cut off by {'the end of the context' if is_full else '--max-new-tokens'}")
        history = [*kept, _remembered(speaker.model.chat, reply)]


def _continue_lines(speaker: Speaker) -> None:
    warn("without a chat template there are no turns, so each line is continued by itself")
    for turn, line in enumerate(_lines()):
        ids, _ = prompt_of(speaker.model, [{"role": "user", "content": line}], ())
        if len(ids) < speaker.model.context:
            speak(speaker, ids, (), turn)
        else:
            warn(f"that line is left out: it is longer than the model's context of {speaker.model.context:,} tokens")


def hold(speaker: Speaker, images: Sequence[str]) -> None:
    """Until the input ends, or Ctrl-C. The pictures belong to the first turn that is remembered."""
    try:
        if speaker.model.is_raw and not images:
            _continue_lines(speaker)
        else:
            _take_turns(speaker, images)
    except KeyboardInterrupt:
        print(flush=True)
