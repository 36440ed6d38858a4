"""Parquet and Arrow to records, through pyarrow."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from files._names import File, suffix
from safeio.errors import UserError

_ROWS_AT_ONCE = 64


def _without_nulls(value: Any) -> Any:
    """One schema serves all rows, so each row has a null for every key that only others have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _batches(stream: BinaryIO, kind: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == ".parquet":
        return pyarrow.parquet.ParquetFile(stream).iter_batches(_ROWS_AT_ONCE)
    has_index = stream.read(6) == b"ARROW1"  # the datasets library writes the other form, a stream
    stream.seek(0)
    if has_index:
        reader = pyarrow.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(stream)


def arrow_rows(file: File) -> Iterator[Any]:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{file.name}: reading Parquet or Arrow needs `pip install pyarrow`") from None
    try:
        with open(file.path, "rb") as stream:
            for batch in _batches(stream, suffix(file.name)):
                batch.validate(full=True)  # a damaged file's offsets could point anywhere in memory
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    yield from _without_nulls(batch.slice(start, _ROWS_AT_ONCE).to_pylist())
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {file.name}: {error}") from error
