"""Tell one model from another by its content, wherever it lies and however its files are cut."""

import hashlib
import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from puretune.hf.source import Source
from safeio import lock, write_text

_PREFIX = "sha256:"  # format version 1 had none
_PIECE = 2**22  # numbers hashed at a time
_WORTH_REMEMBERING = 2**24  # bytes of weights; fewer are hashed in a moment


def _tensor_digest(source: Source, name: str) -> bytes:
    shape = source.shapes[name]
    digest = hashlib.sha256(f"{name} {list(shape)}".encode())
    rows = max(_PIECE // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, shape[0] if shape else 1, rows):
        digest.update(source.read(name, slice(start, start + rows)).contiguous().numpy().data)
    return digest.digest()


def _hash_weights(source: Source) -> str:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        digests = pool.map(partial(_tensor_digest, source), sorted(source.shapes))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _memo(source: Source) -> Path | None:
    """Where the digest of these very files is remembered. A write changes a file's ctime, and no call sets it back."""
    stats = [path.stat() for path in sorted(source.folder.glob("*.safetensors"))] if source.folder else []
    may_still_change = any(time.time() - stat.st_ctime < 2 for stat in stats)  # within the clock's resolution
    if may_still_change or sum(stat.st_size for stat in stats) < _WORTH_REMEMBERING:
        return None
    facts = [sorted(source.shapes), [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "puretune" / "weights" / hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _weights_digest(source: Source) -> str:
    memo = _memo(source)
    if memo:
        with suppress(OSError):  # a cache that cannot be written only costs time
            memo.parent.mkdir(parents=True, exist_ok=True)
            with lock(memo.with_suffix(".lock")):  # one process hashes, and the others read its result
                if not memo.exists() or memo.stat().st_size != 64:
                    write_text(memo, _hash_weights(source))
                return memo.read_text()
    return _hash_weights(source)


def fingerprint(source: Source) -> str:
    """A digest of the config and of every number in every weight."""
    if source.known_as:
        return source.known_as()
    config = {key: value for key, value in source.json("config.json").items() if key not in ("dtype", "torch_dtype")}
    content = json.dumps([config, _weights_digest(source)], sort_keys=True)
    return _PREFIX + hashlib.sha256(content.encode()).hexdigest()[:16]


def _first_rows(source: Source) -> str:
    """What format version 1 knew a model by: its config, and the first row of every weight."""
    digest = hashlib.sha256(json.dumps(source.json("config.json"), sort_keys=True).encode())
    for name in sorted(source.shapes):
        digest.update(source.read(name, slice(0, 1)).bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def fingerprint_like(stored: str, source: Source) -> str:
    """The source's fingerprint, of the same kind as one that was stored."""
    return fingerprint(source) if str(stored).startswith(_PREFIX) else _first_rows(source)
