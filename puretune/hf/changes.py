"""Derive one `Source` from another, by trained weights, an adapter, new tokens or rounding to 4 bits.

Nothing is loaded here. Each change is applied to a weight's rows when they are read.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ckpt
import model
from puretune import quantized, vocab
from layers.decoder import Arch
from layers.experts import Experts
from layers.weight_names import SCORE, TEXT_PREFIX, adapted_modules, lora_names, weight_of
from puretune.hf import peft_folder, storage
from puretune.hf.network import score_config
from puretune.hf.peft_folder import Adapter, LowRank, TokenRows
from puretune.hf.source import Continued, Read, Source, find_template, fingerprint, read_small_files
from safeio import require


class Changes(NamedTuple):
    """The changes to a base model, by the name of the weight. The three kinds are applied in this order."""

    shapes: model.Shapes  # of the weights, once they are changed
    stored_as: storage.StoredAs
    whole: Mapping[str, Callable[[slice], Tensor]] = {}  # replaces the weight
    low_rank: Mapping[str, LowRank] = {}  # is added to the weight
    rows: Mapping[str, TokenRows] = {}  # replaces some tokens' rows


def _from_base(base: Source, changes: Changes, name: str, rows: slice) -> Tensor:
    """The base's weight. If the vocabulary has been resized, the weight is cut, or padded with zeros."""
    where, shape = changes.stored_as.get(name, name), changes.shapes[name]
    if not isinstance(where, str) or base.shapes.get(where, shape)[:1] == tuple(shape[:1]):
        return storage.joined(base.read, changes.shapes, changes.stored_as, name, rows)
    first, end, _ = rows.indices(shape[0])
    old = base.read(where, slice(first, end))
    return F.pad(old, (0, 0, 0, end - first - len(old)))


def _with_rows(weight: Tensor, first: int, own: TokenRows) -> Tensor:
    """Put the tokens' own rows into `weight`, which is a fresh copy of a table's rows from `first` on."""
    places = torch.tensor(own.ids) - first
    is_inside = (places >= 0) & (places < len(weight))
    if is_inside.any():
        weight[places[is_inside]] = own.read()[is_inside]
    return weight


def reader(base: Source | None, changes: Changes) -> Read:
    """A reader for the changed model. It takes the weights' own names, and the names that they are stored under."""

    def read(name: str, rows: slice) -> Tensor:
        if name in changes.whole or base is None:
            weight = changes.whole[name](rows)
        else:
            weight = _from_base(base, changes, name, rows)
        if name in changes.low_rank:
            weight = weight + changes.low_rank[name].read(rows)
        if name in changes.rows:
            weight = _with_rows(weight, rows.indices(changes.shapes[name][0])[0], changes.rows[name])
        return weight

    return storage.splitting(read, changes.shapes, changes.stored_as)


def still_packed(base: Source, changes: Changes) -> dict[str, quantized.Packable]:
    """The base's 4-bit weights that are not replaced, each with its adapter beside it."""
    packed = dict(base.packed)
    for name in [*changes.whole, *changes.rows]:
        for stored in storage.pieces_of(name, changes.stored_as):
            packed.pop(stored, None)
    for name, low_rank in changes.low_rank.items():
        for stored in packed.keys() & storage.pieces_of(name, changes.stored_as):
            packed[stored] = packed[stored]._replace(added=(*packed[stored].added, low_rank.factors))
    return packed


def _applied(base: Source, changes: Changes) -> Source:
    changes = changes._replace(shapes={**base.shapes, **changes.shapes})
    shapes = storage.stored_shapes(changes.shapes, changes.stored_as) if base.shapes else {}
    return base._replace(shapes=shapes, read=reader(base, changes), packed=still_packed(base, changes))


# New tokens, and four bits


def _means(source: Source, table: str, pieces: list[list[int]]) -> Tensor:
    return torch.stack([torch.cat([source.read(table, slice(i, i + 1)) for i in ids]).mean(0) for ids in pieces])


def with_tokens(source: Source, tokens: Sequence[str], template: str) -> Source:
    """Add tokens. In the embedding and in the head, each starts as the mean of the pieces that it was split into.

    A token that the model already has keeps its rows, but those are trained too.
    """
    arch = source.architecture()
    files, pieces = vocab.with_tokens(source.files, tokens, template)
    size = max(arch.vocab, max(pieces) + 1)
    can_grow = size == arch.vocab or not arch.blocks[0].layer_inputs
    require(can_grow, "--model.add-tokens cannot grow a model with per-layer inputs; use its <unusedN> tokens")

    # A tokenizer may have more tokens than the model has rows. Such tokens get rows too, but cannot serve as pieces.
    ids = tuple(sorted({*pieces, *range(arch.vocab, size)}))
    starts = [[piece for piece in pieces.get(i, []) if piece < arch.vocab] or [0] for i in ids]
    shapes: model.Shapes = {f"{arch.names[table]}.weight": (size, arch.width) for table in ("embed", "head")}
    stored_as = storage.find(shapes, source.shapes, arch.aliases)
    rows = {}
    for name in shapes:
        table = str(stored_as.get(name, name))
        if source.shapes.get(table) == (arch.vocab, arch.width):
            rows[name] = TokenRows(ids, cache(partial(_means, source, table, starts)))

    grown = _applied(source._replace(files=files), Changes({name: shapes[name] for name in rows}, stored_as, rows=rows))
    trained = tuple(sorted({*source.trained_tokens, *ids}))
    return grown.with_settings(vocab_size=size)._replace(known_as=partial(fingerprint, source), trained_tokens=trained)


def in_four_bits(source: Source) -> Source:
    """Round the blocks' projections and their experts to NF4. A model that is already in four bits stays as it is."""
    quantized.library()
    if source.packed:
        return source
    arch = source.architecture()
    shapes = model.layout(arch, model.LoraConfig(rank=1, experts=True))[1]
    matrices = {name: shapes[name] for name in map(weight_of, adapted_modules(shapes))}
    stored = storage.stored_shapes(matrices, storage.find(matrices, source.shapes, arch.aliases))
    transposed = arch.blocks[0].transposed
    packed = {name: quantized.rounding(partial(source.read, name), shape, transposed) for name, shape in stored.items()}

    def read(name: str, rows: slice) -> Tensor:
        return packed[name].read(rows) if name in packed else source.read(name, rows)

    return source._replace(read=read, packed=packed, known_as=partial(fingerprint, source))


# A PEFT adapter, either merged into the weights or kept apart to be trained further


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


def _with_its_files(base: Source, adapter: Adapter) -> Source:
    """The tokenizer and template that lie beside an adapter are the ones that it was trained with."""
    own = read_small_files(adapter.folder) | {"config.json": base.files["config.json"]}
    outdated = ("special_tokens_map.json", "added_tokens.json") if "tokenizer_config.json" in own else ()
    files = {name: content for name, content in base.files.items() if name not in outdated}
    return base._replace(files=files | own, template=find_template(adapter.folder) or base.template)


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


def _fit(base: Source, adapter: Adapter) -> tuple[Source, Changes]:
    """The base with the files that an adapter implies, and the adapter's changes, checked and under our names.

    An adapter may also resize the vocabulary, untie the head, or make the model a reward model.
    """
    arch = base.architecture()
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
        for tensors in (adapter.whole, adapter.rows, before):  # these are copies, made above
            tensors.pop(head, None)
    elif head not in before:  # the adapter unties the head, which starts as a copy of the embedding
        before[head] = before[embedding]
        whole[head] = partial(base.read, str(stored_as.get(embedding, embedding)))

    sizes = [adapter.whole[name].shape[:1] for name in (embedding, head) if name in adapter.whole]
    size = max([*max(sizes, default=[arch.vocab]), *(max(own.ids) + 1 for own in adapter.rows.values())])
    tables = {name: (size, arch.width) for name in (embedding, head) if name in before}
    shapes = {**before, **tables, **({SCORE: (1, arch.width)} if scores else {})}
    _check(adapter, base, before, shapes)

    if size != arch.vocab:
        source = source.with_settings(vocab_size=size)
    if is_tied != arch.tied:
        source = source.with_settings(tie_word_embeddings=False)
    if SCORE in adapter.whole:
        source = _as_reward_model(source, str(stored_as.get(head, head)))
    whole.update({name: partial(ckpt.read, stored) for name, stored in adapter.whole.items()})
    return source, Changes(shapes, stored_as, whole, adapter.low_rank, adapter.rows)


def _as_reward_model(source: Source, head: str) -> Source:
    config = source.json("config.json")
    files = {**source.files, "config.json": json.dumps(config | score_config(config)).encode()}
    source = source._replace(files=files, shapes={name: shape for name, shape in source.shapes.items() if name != head})
    pad = vocab.pad_id(source.files)
    return source if pad is None else source.with_settings(pad_token_id=pad)


def merged(base: Source, adapter: Adapter) -> Source:
    """The base with the adapter merged in, as PEFT would merge it."""
    return _applied(*_fit(base, adapter))._replace(
        address=adapter.address,
        folder=adapter.folder,
        known_as=lambda: f"{fingerprint(base)}+{peft_folder.digest(adapter)}",
    )


def continued(base: Source, adapter: Adapter) -> Source:
    """The base with all of the adapter's changes except its A and B matrices, which stay apart to be trained.

    A checkpoint holds only the trained weights, and takes the rest from the base. So every weight or token row that
    differs from the base has to be trained too.
    """
    source, changes = _fit(base, adapter)
    arch = base.architecture()
    whole = set(changes.whole) - {SCORE}  # a reward model's head is trained in any case
    tokens = {i for own in changes.rows.values() for i in own.ids}
    for name in whole & {f"{arch.names['embed']}.weight", f"{arch.names['head']}.weight"}:
        where, shared = str(changes.stored_as.get(name, name)), min(arch.vocab, changes.shapes[name][0])
        if adapter.saves(name) or (base.shapes and where not in base.shapes):
            continue
        # PEFT also stores a frozen table that was only resized. Just the new rows of such a table are trained.
        if not base.shapes or storage.are_equal(changes.whole[name], partial(base.read, where), (shared, arch.width)):
            whole.remove(name)
            tokens.update(range(shared, changes.shapes[name][0]))
    if source.architecture().tied:
        whole.discard(f"{arch.names['head']}.weight")

    halves = {}
    for name, low_rank in changes.low_rank.items():
        down, up = lora_names(name.removesuffix(".weight"))
        halves.update({down: low_rank.down, up: low_rank.up})
    return _applied(source, changes._replace(low_rank={}))._replace(
        known_as=partial(fingerprint, base),
        trained_tokens=tuple(sorted(tokens)),
        adapter=Continued(halves, tuple(sorted(whole)), peft_folder.digest(adapter), merged(base, adapter)),
    )
