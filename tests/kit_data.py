"""The data path on its own, with no model: a tokenizer for a template, and a file's rows as text."""

import re
from functools import cache, partial
from pathlib import Path

import kit
import torch

import data
from puretune import files, prepare, rows
from puretune.template import make_chat
from safeio import UserError

END = "<|im_end|>"


def make(template=kit.CHATML, add_bos=False, **options):
    """Our Chat and transformers' tokenizer. A template's tags are special tokens, as they are in its own tokenizer."""
    if template and (kit.TEMPLATES / f"{template[:50]}.jinja").exists():
        template = (kit.TEMPLATES / f"{template}.jinja").read_text()
    tags = re.findall(r"<[|｜/]?[\w▁/]+[|｜]?>|\[/?[A-Z_]+\]", template or "")
    reference = kit.make_tokenizer(sorted(set(tags)), template, add_bos)
    tokens = reference.special_tokens_map
    if "<|observation|>" in tags:  # GLM's generation config lists the role tokens as stop tokens
        options["stops"] = reference.convert_tokens_to_ids(["<|user|>", "<|observation|>"])
    return make_chat(reference.backend_tokenizer.to_str().encode(), template, tokens, **options), reference


@cache
def _tokenizer_json(markers):
    return kit.make_tokenizer(markers).backend_tokenizer.to_str().encode()


def chat_of(text):
    """As `make`, but quicker, and only our Chat."""
    markers = set(re.findall(r"<[|｜][^<>\s]+>|<\w+\|>|</assistant>", text)) - {"<|im_start|>", END}
    return make_chat(_tokenizer_json(tuple(sorted(markers))), text, {"bos_token": "<s>", "eos_token": END})


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


def read_texts(*patterns, fields=None):
    result = []
    for file in files.find(map(str, patterns)):
        for line, record in files.read(file, partial(rows.is_known, fields)):
            try:
                files.to_json(record)
                result.append(tuple(message["content"] for message in rows.parse(record, fields).messages))
            except UserError as error:
                raise UserError(f"{file.name}:{line}: {error}") from None
    return result


def load(tokenizer, source, encode=None, **options):
    """The training set of a path, or of a list of records."""
    path = source if isinstance(source, str | Path) else kit.write_rows("rows.jsonl", source)
    options.setdefault("max_len", 2048)
    return prepare.load_sets(data.DataConfig((str(path),), **options), tokenizer, encode, 0, None)["train"]


def stored(dataset):
    return [data.row(dataset, i) for i in range(len(dataset.members))]


def shown(tokenizer, dataset):
    """Every sequence as the dry run prints it."""
    return [prepare.show(tokenizer, entry).partition("\n")[2] for entry in prepare.preview(dataset, 10**6)]


def targets(tokenizer, dataset):
    return [re.findall("(?s)⟦(.*?)⟧", text) for text in shown(tokenizer, dataset)]


class Spy:
    """Stands in for a tokenizer, and notes how many characters each call hands it."""

    def __init__(self, tokenizer):
        self.tokenizer, self.sizes = tokenizer, []

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def encode(self, text):
        return self.encode_batch([text])[0]

    def encode_batch(self, texts):
        self.sizes.append(sum(map(len, texts)))
        return self.tokenizer.encode_batch(texts)


def scored_by_transformers(model, preview):
    """For each (file, line) of a preview: its summed loss, its hits, and its count of targets."""
    scores = {}
    for entry in preview:
        ids, is_target = torch.tensor(entry["tokens"]), torch.tensor(entry["trained"][1:]).bool()
        logits, labels = model(ids[None]).logits[0, :-1][is_target], ids[1:][is_target]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        scores[entry["file"], entry["line"]] = loss, (logits.argmax(-1) == labels).sum().item(), len(labels)
    return scores


def pooled(scores, *files):
    loss, hits, count = map(sum, zip(*(score for (file, _), score in scores.items() if file in files), strict=True))
    return {"loss": loss / count, "token_accuracy": hits / count}
