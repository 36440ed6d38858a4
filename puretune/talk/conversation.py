"""Replies that are printed as they are written: to one prompt, or to each line of the input as a conversation.

Only replies go to stdout. Notices go to stderr.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from puretune import decoding
from layers.pictures import Pictures
from puretune.images.marking import prompt_with_pictures
from puretune.talk import Speaker, is_text
from puretune.template import Chat, Message, decode, encode
from safeio import UserError, printable, require, warn

_NO_CHARACTER = "\ufffd"  # what a tokenizer makes of bytes that are not a whole character


def _prompt(speaker: Speaker, turns: list[Message], images: Sequence[str]) -> tuple[list[int], Pictures]:
    """The prompt for a reply to these turns. Without a template, only the last of them counts."""
    require(is_text(turns[-1]["content"]), "the prompt is not UTF-8 text")
    if images:
        return prompt_with_pictures(speaker.source, speaker.chat, speaker.opening + turns, list(images))
    if speaker.is_raw:
        return speaker.chat.bos + encode(speaker.chat, turns[-1]["content"]), ()
    return encode(speaker.chat, speaker.chat.render(speaker.opening + turns, None, True)), ()


def _speak(speaker: Speaker, prompt: list[int], pictures: Pictures, turn: int) -> str:
    """Print each character of a reply as soon as it is whole, and return the reply's text."""
    net, chat, seed, config = speaker.net, speaker.chat, speaker.seed_of(turn), speaker.sampling
    ids, text, shown = [], "", 0
    for token in decoding.stream(net, speaker.params, prompt, seed, chat.stops, config, speaker.transport, pictures):
        ids.append(token)
        text = text if token in chat.stops else decode(chat, ids)  # a token's text may depend on those before it
        settled = text.rstrip(_NO_CHARACTER)
        print(printable(settled[shown:]), end="", flush=True)
        shown = max(shown, len(settled))
    print(printable(text[shown:]), flush=True)
    if ids[-1] not in chat.stops:
        is_full = len(ids) < config.max_new_tokens
        warn(f"the reply was cut off by {'the end of the context' if is_full else '--max-new-tokens'}")
    return text


def reply_to(speaker: Speaker, prompt: str, images: Sequence[str]) -> None:
    ids, pictures = _prompt(speaker, [{"role": "user", "content": prompt}], images)
    require(0 < len(ids) < speaker.context, "--prompt is empty, or longer than the model's context")
    _speak(speaker.loaded(has_pictures=bool(images)), ids, pictures, turn=0)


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
    """The newest turns that leave room for a reply, and their prompt. The last turn is always kept."""
    context = speaker.context
    longest = context - min(speaker.sampling.max_new_tokens, context // 2)
    while True:
        ids, pictures = _prompt(speaker, turns, images)
        if len(ids) <= longest or len(turns) == 1:
            return turns, ids, pictures
        turns = turns[2:]


def _remembered(chat: Chat, reply: str) -> Message:
    """The reply as a turn. gpt-oss's template refuses its own channel marks, so it gets the text after them."""
    try:
        chat.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}])
    except UserError:
        for token in chat.tokenizer.get_added_tokens_decoder().values():
            reply = reply.rpartition(token.content)[2] if token.special else reply
    return {"role": "assistant", "content": reply}


def _take_turns(speaker: Speaker, images: Sequence[str]) -> None:
    context, has_turns = speaker.context, images or not speaker.is_raw
    if not has_turns:
        warn("without a chat template there are no turns, so each line is continued by itself")
    history: list[Message] = []
    for turn, line in enumerate(_lines()):
        kept, ids, pictures = _fitted(speaker, [*history, {"role": "user", "content": line}], images)
        if len(ids) >= context:
            warn(f"that message is left out: it makes {len(ids):,} tokens, and the model's context holds {context:,}")
            continue
        forgotten = (len(history) + 1 - len(kept)) // 2
        if forgotten:
            warn(f"the context of {context:,} tokens is full, so the oldest {forgotten} exchange(s) are forgotten")
        reply = _speak(speaker, ids, pictures, turn)
        history = [*kept, _remembered(speaker.chat, reply)] if has_turns else []


def hold(speaker: Speaker, images: Sequence[str]) -> None:
    """Converse until the input ends, or until Ctrl-C. The pictures belong to the oldest turn that is remembered."""
    speaker = speaker.loaded(has_pictures=bool(images))
    try:
        _take_turns(speaker, images)
    except KeyboardInterrupt:
        print(flush=True)
