"""Compute the requests' tokens that the cache lacks, in a packed batch whose rows go on from their cached pasts."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import pack
from grad import Batch
from layers.attention import Attention
from layers.pictures import FirstIds, coordinates, in_batch
from layers.weights import Weights
from pack import common_length, sort_key
from puretune.decoding import attention
from puretune.decoding.cache import STATE, Cache, Store, on_device, write
from puretune.decoding.network import Network
from puretune.decoding.pages import Pool
from puretune.decoding.requests import ID_BITS, Request

TOKENS_IN_A_PASS = 2048


class Work(NamedTuple):
    """A prompt's tokens from `start` to `stop`, to be added to a row that holds the tokens before `start`."""

    row: int
    request: Request
    start: int
    stop: int

    @property
    def past(self) -> bytes:
        """Two works can share tokens only if this is equal: the same past, and the same reach of RoPE."""
        keys = self.request.keys
        return np.append(keys[: self.start], keys[self.start] >> ID_BITS).tobytes()


def passes(works: Sequence[Work]) -> Iterator[list[Work]]:
    """Split the works into batches of similar prompts. As in training, even a shared token has a cost in memory."""
    run, cost = list[Work](), 0.0
    for work in sorted(works, key=lambda work: sort_key(work.request.keys)):
        shared = common_length(run[-1].request.keys, work.request.keys) if run else 0
        if run and shared < work.stop and cost >= TOKENS_IN_A_PASS:
            yield run
            run, cost, shared = [], 0.0, 0
        run.append(work)
        cost += work.stop - max(shared, work.start) + pack.SHARED_TOKEN_COST * work.stop * (shared < work.stop)
    yield run


def _packed(works: list[Work], firsts: FirstIds) -> tuple[Batch, list[int], list[Work]]:
    """The packed batch, the index of each work's sequence in it, and one work for each distinct past.

    For each token, the batch's "pasts" say which past it goes on from, and "offsets" how far after that past it comes.
    """
    pasts: dict[bytes, tuple[int, Work]] = {}
    distinct: dict[bytes, tuple[int, Work, np.ndarray]] = {}
    sequence_of = []
    for work in works:
        number, _ = pasts.setdefault(work.past, (len(pasts), work))
        ids = work.request.keys[work.start : work.stop] % 2**ID_BITS + (number << ID_BITS)
        sequence_of.append(distinct.setdefault(ids.tobytes(), (len(distinct), work, ids))[0])
    batch = pack.pack([pack.Row([pack.marked_at_the_end(ids)]) for _, _, ids in distinct.values()], lag=0)

    columns_T6 = np.empty((len(batch["tokens"]), 6), np.int64)
    for (_, (_, request, start, stop), ids), path in zip(distinct.values(), _paths(batch), strict=True):
        columns = [np.arange(start, stop), ids >> ID_BITS, request.keys[start:stop] >> ID_BITS]
        columns_T6[path] = np.column_stack([*columns, coordinates(request.ids, request.pictures)[start:stop]])
    positions_T, pasts_T, reach_T = torch.from_numpy(columns_T6[:, :3].T.copy())
    batch |= {"offsets": batch["positions"], "positions": positions_T, "pasts": pasts_T, "reach": reach_T}
    if firsts:
        batch |= in_batch(batch["tokens"].numpy(), firsts, []) | {"coordinates": torch.from_numpy(columns_T6[:, 3:])}
    return batch, sequence_of, [work for _, work in pasts.values()]


def _paths(batch: Batch) -> list[np.ndarray]:
    return np.split(batch["paths"].numpy(), np.cumsum(batch["lengths"])[:-1])


def _attention_plan(pool: Pool, batch: Batch, pasts: list[Work], paths: dict[Work, np.ndarray]) -> Batch:
    """The batch's plan for attention, with each run's past before its keys, and the places for the new keys."""
    places = [pool.places(work.request, np.arange(pool.first_seen(work.start), work.start)) for work in pasts]
    size, pages = pool.page_size, np.unique(np.concatenate(places) // pool.page_size)
    past_keys = [np.searchsorted(pages, some // size) * size + some % size for some in places]  # among those pages
    own_keys = np.split(batch["run_keys"].numpy() + len(pages) * size, batch["key_offsets"][1:-1].numpy())
    of_runs = batch["pasts"].numpy()[[start for start, _, _ in batch["runs"]]]
    keys = [np.r_[past_keys[i], own] for i, own in zip(of_runs, own_keys, strict=True)]

    to_places, from_tokens = [], []
    for (_, request, start, stop), path in paths.items():
        positions = np.arange(max(start, pool.first_kept(request)), stop)
        to_places.append(pool.places(request, positions))
        from_tokens.append(path[positions - start])
    written, firsts = np.unique(np.concatenate(to_places), return_index=True)
    return {
        "past_pages": pages,
        "run_keys": np.concatenate(keys),
        "run_sizes": [(queries, len(run)) for (queries, _), run in zip(batch["run_sizes"], keys, strict=True)],
        "query_offsets": batch["query_offsets"].numpy(),
        "key_offsets": np.cumsum([0, *map(len, keys)], dtype=np.int32),
        "to_places": np.stack(np.divmod(written, size)),
        "from_tokens": np.concatenate(from_tokens)[firsts],
    }


def _attend(
    mixer: Attention, plan: Batch, pages: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor
) -> Tensor:
    """Attend as in training, to the cached keys and then the batch's own, and store these."""
    by_token = partial(attention.by_token, attention.choose(mixer, q.device, pages[1].dtype))
    pasts = [x.flatten(0, 1).to(k.dtype) for x in by_token([x.index_select(0, plan["past_pages"]) for x in pages])]
    paths = [torch.cat(both).index_select(0, plan["run_keys"]) for both in zip(pasts, (k, v), strict=True)]
    write(by_token(pages), plan["to_places"], [x.index_select(0, plan["from_tokens"]) for x in (k, v)])
    return mixer.kernel(q.device, q.dtype)(mixer.scoring, plan, q, *paths, *sinks)[0]


def compute(network: Network, cache: Cache, works: list[Work], firsts: FirstIds) -> Tensor:
    """Put the works' tokens into the cache, and return the logits after each work's last token."""
    count, device = len(works), network.device
    if cache.has_bookmarks and STATE in cache.sizes:
        marks = [work._replace(row=len(cache.rows) + work.row, stop=work.request.bookmark) for work in works]
        works = works + [mark for mark in marks if mark.stop > mark.start]
    batch, sequence_of, pasts = _packed(works, firsts)
    by_sequence = _paths(batch)
    paths = {work: by_sequence[i] for work, i in zip(works, sequence_of, strict=True)}
    plans = {}
    for window, pool in cache.pools.items():
        plan = _attention_plan(pool, batch, pasts, paths)
        plans[window] = {name: x if name == "run_sizes" else on_device(x, device) for name, x in plan.items()}
    batch["pasts"] = torch.tensor([work.row for work in pasts])[batch["pasts"]]  # now the cache's row for each past
    batch = pack.to_device(batch, device) | {"staged": True}
    rows, sequences = on_device([[work.row for work in works], sequence_of], device)

    def mix(store: Store, w: Weights, projected: list[Tensor]) -> Tensor:
        mixer = store.mixer
        if store.window != STATE:
            return mixer.around(w, projected, partial(_attend, mixer, plans[store.window], store.tensors))
        if store.can_extend:
            mixed, state = mixer.extend(w, projected, batch, store.tensors)
        else:
            state, mixed = mixer.remember(w, projected, batch, cache.capacity), mixer.packed(w, projected, batch)
        write(tree_leaves(store.tensors), [rows], [x[sequences] for x in tree_leaves(state)])
        return mixed

    return network.run(batch, {i: (partial(mix, store),) for i, store in cache.stores.items()})[sequences[:count]]
