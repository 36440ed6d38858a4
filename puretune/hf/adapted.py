"""Put a PEFT adapter on its base model, either merged into the weights or kept apart to be trained further."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

import ckpt
import model
from puretune import vocab
from layers.decoder import Arch
from layers.experts import Experts
from layers.weight_names import SCORE, TEXT_PREFIX, lora_names
from puretune.hf import peft_folder, storage
from puretune.hf.changes import Changes, applied
from puretune.hf.fingerprints import fingerprint
from puretune.hf.network import score_config
from puretune.hf.peft_folder import Adapter
from puretune.hf.source import SMALL_FILES, Continued, Source, architecture, find_template, with_settings
from safeio import read_json, require


class _Fitted(NamedTuple):
    """An adapter's changes, checked against its base, under the names that our decoder uses."""

    source: Source  # the base's weights, with the adapter's tokenizer and the config that it implies
    shapes: model.Shapes  # of the weights that change
    stored_as: storage.StoredAs
    changes: Changes


def _bare(name: str) -> str:
    """The name of a tower's weight, without the prefixes that differ between releases of transformers."""
    return name.removeprefix("model.").replace("vision_model.", "")


def _with_our_names(adapter: Adapter, base: Source, arch: Arch) -> Adapter:
    """An adapter has the names of the class that it was trained in, which may be an older one, or have no tower."""
    ours = model.layout(arch, model.LoraConfig())[1]
    spellings = {name.replace(TEXT_PREFIX, "model."): name for name in ours}
    spellings.update({str(where): name for name, where in storage.find(ours, base.shapes, arch.aliases).items()})
    spellings.update({name: name for name in [*ours, f"{arch.names['head']}.weight"]})
    others = {_bare(name): name for name in base.shapes}

    def renamed(tensors: dict[str, Any]) -> dict[str, Any]:
        return {spellings.get(name) or others.get(_bare(name), name): tensor for name, tensor in tensors.items()}

    low_rank = renamed(adapter.low_rank)
    if arch.blocks[0].transposed:
        in_blocks = [name for name in low_rank if name.startswith(f"{arch.names['block']}.")]
        low_rank.update({name: low_rank[name]._replace(transposed=True) for name in in_blocks})
    if any(isinstance(block.mlp, Experts) and block.mlp.transposed for block in arch.blocks):
        low_rank.update({name: pair._replace(transposed=True) for name, pair in low_rank.items() if pair.experts})
    return adapter._replace(low_rank=low_rank, whole=renamed(adapter.whole), rows=renamed(adapter.rows))


def _on_tied_base(adapter: Adapter, embedding: str, head: str) -> tuple[Adapter, bool]:
    """List the adapter's changes for the embedding and for the head, and say whether the two are still tied.

    PEFT gives a module in `modules_to_save` its own copy, which unties it. Any other stored table changes both.
    """
    whole, rows = dict(adapter.whole), dict(adapter.rows)
    for name, other in [(embedding, head), (head, embedding)]:
        if name in whole and (adapter.settings.get("ensure_weight_tying") or not adapter.saves(name)):
            whole.setdefault(other, whole[name])
    if embedding in rows:
        rows.setdefault(head, rows[embedding])

    tables = [whole[name] for name in (embedding, head) if name in whole]
    ids = [rows[name].ids if name in rows else () for name in (embedding, head)]
    is_tied = len(tables) != 1 and ids[0] == ids[1] and not adapter.low_rank.keys() & {embedding, head}
    if is_tied and tables:
        first, second = (partial(ckpt.read, table) for table in tables)
        is_tied = tables[0].shape == tables[1].shape and storage.are_equal(first, second, tables[0].shape)
    conflict = "trainable_token_indices on a tied model whose head and embedding it also changes apart"
    require(is_tied or not rows, f"{adapter.folder / peft_folder.CONFIG} has {conflict}, which is not implemented")
    return adapter._replace(whole=whole, rows=rows), is_tied


def _without(adapter: Adapter, name: str) -> Adapter:
    whole = {key: stored for key, stored in adapter.whole.items() if key != name}
    return adapter._replace(whole=whole, rows={key: rows for key, rows in adapter.rows.items() if key != name})


def _with_its_files(base: Source, adapter: Adapter) -> Source:
    """The tokenizer and template that lie beside an adapter are the ones that it was trained with."""
    names = [name for name in SMALL_FILES if name != "config.json" and (adapter.folder / name).exists()]
    for name in names:
        if name.endswith(".json"):
            read_json(adapter.folder / name)  # so that broken JSON is reported with its file's name
    outdated = ("special_tokens_map.json", "added_tokens.json") if "tokenizer_config.json" in names else ()
    files = {name: content for name, content in base.files.items() if name not in outdated}
    files.update({name: (adapter.folder / name).read_bytes() for name in names})
    return base._replace(files=files, template=find_template(adapter.folder) or base.template)


def _check(adapter: Adapter, base: Source, before: model.Shapes, shapes: model.Shapes) -> None:
    """`before` has the base's shapes, and `shapes` has those of the adapted model."""
    misfit = f"{adapter.address} does not fit {base.address}"
    found = [(name, tensor.shape) for tensors in (adapter.whole, adapter.low_rank) for name, tensor in tensors.items()]
    found += [(name, (*shapes.get(name, ())[:1], own.read().shape[1])) for name, own in adapter.rows.items()]
    for name, shape in found:
        require(name in shapes or not base.shapes, f"{misfit}, which has no {name}")
        require(shape == shapes.get(name, shape), f"{misfit}: its {name} is {shape}, not {shapes.get(name)}")
    for name in [name for name in before if shapes[name] != before[name] and name not in adapter.whole]:
        own = adapter.rows[name].ids if name in adapter.rows else ()
        is_covered = len({i for i in own if i >= before[name][0]}) == shapes[name][0] - before[name][0]
        require(is_covered, f"{misfit}: it has {shapes[name][0]:,} tokens, but not all their rows of {name}")


def _fit(base: Source, adapter: Adapter) -> _Fitted:
    """An adapter may also resize the vocabulary, untie the head, or make the model a reward model."""
    arch = architecture(base)
    embedding, head = f"{arch.names['embed']}.weight", f"{arch.names['head']}.weight"
    adapter, source = _with_our_names(adapter, base, arch), _with_its_files(base, adapter)
    scores = SCORE in adapter.whole or SCORE in base.shapes
    is_tied = arch.tied
    if arch.tied and not scores:
        adapter, is_tied = _on_tied_base(adapter, embedding, head)

    ours = model.layout(arch, model.LoraConfig())[1]
    named = {**dict.fromkeys([head, *adapter.whole, *adapter.low_rank], (0,)), **ours}
    stored_as = storage.find(named, base.shapes, arch.aliases)
    before = {name: base.shapes[where] for name in named if (where := str(stored_as.get(name, name))) in base.shapes}
    before.update(ours)
    whole: dict[str, Callable[[slice], Tensor]] = {}
    if scores or (is_tied and head not in before):
        adapter = _without(adapter, head)
        before.pop(head, None)
    elif head not in before:  # the adapter unties the head, which starts as a copy of the embedding
        before[head] = before[embedding]
        whole[head] = partial(base.read, str(stored_as.get(embedding, embedding)))

    sizes = [adapter.whole[name].shape[:1] for name in (embedding, head) if name in adapter.whole]
    size = max([*max(sizes, default=[arch.vocab]), *(max(own.ids) + 1 for own in adapter.rows.values())])
    tables = {name: (size, arch.width) for name in (embedding, head) if name in before}
    shapes = {**before, **tables, **({SCORE: (1, arch.width)} if scores else {})}
    _check(adapter, base, before, shapes)

    if size != arch.vocab:
        source = with_settings(source, vocab_size=size)
    if is_tied != arch.tied:
        source = with_settings(source, tie_word_embeddings=False)
    if SCORE in adapter.whole:
        source = _as_reward_model(source, str(stored_as.get(head, head)))
    whole.update({name: partial(ckpt.read, stored) for name, stored in adapter.whole.items()})
    return _Fitted(source, shapes, stored_as, Changes(whole, adapter.low_rank, adapter.rows))


def _as_reward_model(source: Source, head: str) -> Source:
    config = source.json("config.json")
    files = {**source.files, "config.json": json.dumps(config | score_config(config)).encode()}
    source = source._replace(files=files, shapes={name: shape for name, shape in source.shapes.items() if name != head})
    pad = vocab.pad_id(source.files)
    return source if pad is None else with_settings(source, pad_token_id=pad)


def merged(base: Source, adapter: Adapter) -> Source:
    """The base with the adapter merged in, as PEFT would merge it."""
    source = applied(*_fit(base, adapter))
    return source._replace(
        address=adapter.address,
        folder=adapter.folder,
        known_as=lambda: f"{fingerprint(base)}+{peft_folder.digest(adapter)}",
    )


def continued(base: Source, adapter: Adapter) -> Source:
    """The base with all of the adapter's changes except its A and B matrices, which stay apart to be trained.

    A checkpoint holds only the trained weights, and takes the rest from the base. So every weight or token row that
    differs from the base has to be trained too.
    """
    source, shapes, stored_as, changes = _fit(base, adapter)
    arch = architecture(base)
    whole = set(changes.whole) - {SCORE}  # a reward model's head is trained in any case
    tokens = {i for own in changes.rows.values() for i in own.ids}
    for name in whole & {f"{arch.names['embed']}.weight", f"{arch.names['head']}.weight"}:
        where, shared = str(stored_as.get(name, name)), min(arch.vocab, shapes[name][0])
        if adapter.saves(name) or (base.shapes and where not in base.shapes):
            continue
        # PEFT also stores a frozen table that was only resized. Just the new rows of such a table are trained.
        if not base.shapes or storage.are_equal(changes.whole[name], partial(base.read, where), (shared, arch.width)):
            whole.remove(name)
            tokens.update(range(shared, shapes[name][0]))
    if architecture(source).tied:
        whole.discard(f"{arch.names['head']}.weight")

    halves = {}
    for name, low_rank in changes.low_rank.items():
        down, up = lora_names(name.removesuffix(".weight"))
        halves.update({down: low_rank.down, up: low_rank.up})
    source = applied(source, shapes, stored_as, changes._replace(low_rank={}))
    return source._replace(
        known_as=partial(fingerprint, base),
        trained_tokens=tuple(sorted(tokens)),
        adapter=Continued(halves, tuple(sorted(whole)), peft_folder.digest(adapter), merged(base, adapter)),
    )
