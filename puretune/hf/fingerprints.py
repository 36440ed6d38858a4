"""Tell one model from another by its content, wherever it is stored and however it is sharded."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from puretune.hf.source import Source, in_pieces
from safeio import lock, write_text

_PREFIX = "sha256:"  # fingerprints of format version 1 have no prefix
_WORTH_REMEMBERING = 2**24  # bytes of weights; fewer are hashed in a moment


def _tensor_digest(source: Source, name: str) -> bytes:
    shape = source.shapes[name]
    digest = hashlib.sha256(f"{name} {list(shape)}".encode())
    for rows in in_pieces(shape):
        digest.update(source.read(name, rows).contiguous().numpy().data)
    return digest.digest()


def _hash_weights(source: Source) -> str:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        digests = pool.map(partial(_tensor_digest, source), sorted(source.shapes))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _cache_file(source: Source) -> Path | None:
    """The file that caches these weights' digest. It is keyed by their ctime, which any write changes for good."""
    stats = [path.stat() for path in sorted(source.folder.glob("*.safetensors"))] if source.folder else []
    may_still_change = any(time.time() - stat.st_ctime < 2 for stat in stats)  # within the clock's resolution
    if may_still_change or sum(stat.st_size for stat in stats) < _WORTH_REMEMBERING:
        return None
    facts = [sorted(source.shapes), [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "puretune" / "weights" / hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _weights_digest(source: Source) -> str:
    cached = _cache_file(source)
    if cached:
        with suppress(OSError):  # a cache that cannot be written only costs time
            cached.parent.mkdir(parents=True, exist_ok=True)
            with lock(cached.with_suffix(".lock")):  # one process hashes, and the others read its result
                if not cached.exists() or cached.stat().st_size != 64:
                    write_text(cached, _hash_weights(source))
                return cached.read_text()
    return _hash_weights(source)


def fingerprint(source: Source) -> str:
    """A digest of the config and of every number in every weight."""
    if source.known_as:
        return source.known_as()
    config = {key: value for key, value in source.json("config.json").items() if key not in ("dtype", "torch_dtype")}
    content = json.dumps([config, _weights_digest(source)], sort_keys=True)
    return _PREFIX + hashlib.sha256(content.encode()).hexdigest()[:16]


def _first_rows(source: Source) -> str:
    """The fingerprint of format version 1: a digest of the config and of the first row of every weight."""
    digest = hashlib.sha256(json.dumps(source.json("config.json"), sort_keys=True).encode())
    for name in sorted(source.shapes):
        digest.update(source.read(name, slice(0, 1)).bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def fingerprint_like(stored: str, source: Source) -> str:
    """The source's fingerprint, of the same kind as one that was stored."""
    return fingerprint(source) if str(stored).startswith(_PREFIX) else _first_rows(source)
