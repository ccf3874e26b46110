"""The feature cache: one SQLite file that concurrent processes can share."""

import os
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bnc._utils.files import get_backbone_directory, get_cache_directory
from bnc.errors import BncError

_DATABASE_NAME = "features-2.sqlite"
_SCHEMA = """
    PRAGMA page_size = 32768;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS features (
        extractor TEXT, digest BLOB, vector BLOB NOT NULL, checksum INTEGER NOT NULL,
        UNIQUE (extractor, digest)
    );
    CREATE TABLE IF NOT EXISTS files (
        path BLOB PRIMARY KEY, stamp BLOB NOT NULL, digest BLOB NOT NULL, further_pages INTEGER
    ) WITHOUT ROWID;
"""
_FLUSH_INTERVAL_SECONDS = 1.0


class FeatureCache:
    """One extractor's feature vectors by content digest, and files' digests by path.

    Use it as a context manager. New entries are flushed about once a second, which bounds both
    the work that a killed process loses and the time for which the database is locked. SQLite
    does not detect corruption inside a value, so a vector that fails its checksum is a miss.

    Args:
        extractor_key: Everything that a vector depends on, other than its input.
        pooled_width: For vectors with inner views, the number of leading values that are stored
            in float32. The rest are stored in float16. None stores them all in float32.
        temporary: Whether to use a private database that is deleted on exit.

    Raises:
        BncError: From any method, if the database is corrupt or cannot be written.
    """

    def __init__(
        self, extractor_key: str, *, pooled_width: int | None = None, temporary: bool = False
    ) -> None:
        self._key, self._pooled_width = extractor_key, pooled_width
        self._checksum_seed = zlib.crc32(os.fsencode(extractor_key))
        self._new_vectors: dict[bytes, bytes] = {}
        self._new_files: list[tuple[bytes, bytes, bytes, int]] = []
        self._flush_time = time.monotonic()
        self._database = _open_database(temporary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._database):
            self._flush()

    def get_vector(self, digest: bytes) -> np.ndarray | None:
        """Look up features by content.

        Args:
            digest: The SHA-256 of an image or a text.

        Returns:
            A float32 vector that must not be modified, or None on a miss.
        """
        if digest in self._new_vectors:
            return self._decode_vector(self._new_vectors[digest])
        query = """
            SELECT CAST(vector AS BLOB), checksum FROM features WHERE extractor = ? AND digest = ?
        """
        with _wrap_errors():
            row = self._database.execute(query, (self._key, digest)).fetchone()
        is_valid = row and row[1] == self._compute_checksum(digest, row[0])
        return self._decode_vector(row[0]) if is_valid else None

    def get_files(self, paths: list[bytes]) -> dict[bytes, tuple[bytes, np.ndarray, int]]:
        """Look up features by path, in one query.

        Args:
            paths: Up to a few hundred absolute paths.

        Returns:
            For each hit, the file's stamp, features and extra page count when it was last read.
        """
        query = f"""
            SELECT path, CAST(stamp AS BLOB), CAST(further_pages AS INTEGER), digest,
                CAST(vector AS BLOB), checksum
            FROM files CROSS JOIN features USING (digest)
            WHERE extractor = ? AND path IN ({",".join("?" * len(paths))})
        """
        with _wrap_errors():
            rows = self._database.execute(query, (self._key, *paths)).fetchall()
        return {
            path: (stamp, self._decode_vector(vector), page_count)
            for path, stamp, page_count, digest, vector, checksum in rows
            if checksum == self._compute_checksum(digest, vector)
        }

    def put_vector(self, digest: bytes, vector: np.ndarray) -> np.ndarray:
        """Store features.

        Args:
            digest: The SHA-256 of an image or a text.
            vector: Its features.

        Returns:
            `vector` with the rounding of its storage: the same bits that a lookup returns.
        """
        pooled, inner = np.split(vector, [self._pooled_width or len(vector)])
        content = pooled.astype("<f4").tobytes() + inner.astype("<f2").tobytes()
        self._new_vectors[digest] = content
        self._flush_if_due()
        return self._decode_vector(content)

    def put_file(self, path: bytes, stamp: bytes, digest: bytes, page_count: int) -> None:
        """Record a file's digest, so that the file need not be read while it is unchanged.

        Args:
            path: Its absolute path.
            stamp: A value that changes whenever the file does.
            digest: The SHA-256 of its content.
            page_count: The number of TIFF pages after the first.
        """
        self._new_files.append((path, stamp, digest, page_count))
        self._flush_if_due()

    def _decode_vector(self, content: bytes) -> np.ndarray:
        if self._pooled_width is None:
            return np.frombuffer(content, "<f4")
        pooled = np.frombuffer(content, "<f4", self._pooled_width)
        return np.concatenate([pooled, np.frombuffer(content, "<f2", offset=pooled.nbytes)])

    def _compute_checksum(self, digest: bytes, vector: bytes | None) -> int:
        """Cover the key too, so that one image's vector is invalid for another image."""
        return zlib.crc32(vector or b"", zlib.crc32(digest, self._checksum_seed))

    def _flush_if_due(self) -> None:
        if time.monotonic() - self._flush_time > _FLUSH_INTERVAL_SECONDS:
            self._flush()

    def _flush(self) -> None:
        vectors, files = self._new_vectors, self._new_files
        rows = [(self._key, *item, self._compute_checksum(*item)) for item in vectors.items()]
        if rows or files:
            with _wrap_errors(), self._database as database:
                database.executemany("INSERT OR REPLACE INTO features VALUES (?,?,?,?)", rows)
                database.executemany("INSERT OR REPLACE INTO files VALUES (?,?,?,?)", files)
        self._new_vectors, self._new_files, self._flush_time = {}, [], time.monotonic()


@dataclass(frozen=True)
class CacheSummary:
    """The contents of the cache directory.

    Attributes:
        directory: Its path.
        vector_counts: The number of vectors for each backbone and precision.
        feature_bytes: The size of the database.
        backbone_bytes: The size of the backbones converted for the CPU. Their downloads are in
            Hugging Face's own cache.
    """

    directory: Path
    vector_counts: dict[str, int]
    feature_bytes: int
    backbone_bytes: int


def summarize_cache() -> CacheSummary:
    """Measure the cache, creating it if it is missing.

    Returns:
        Its location, entry counts and sizes.
    """
    with closing(_open_database()) as database, _wrap_errors():
        counts = dict(database.execute("SELECT extractor, count(*) FROM features GROUP BY 1"))
    directory = get_cache_directory()
    backbone_bytes = sum(file.stat().st_size for file in get_backbone_directory().glob("*"))
    feature_bytes = (directory / _DATABASE_NAME).stat().st_size
    return CacheSummary(directory, counts, feature_bytes, backbone_bytes)


def clear_cache(*, backbones: bool = False) -> None:
    """Delete the cached features.

    Args:
        backbones: Whether to delete the converted backbones too.
    """
    with _wrap_errors():
        for file in get_cache_directory().glob("features-*.sqlite*"):
            file.unlink()
        if backbones and get_backbone_directory().exists():
            shutil.rmtree(get_backbone_directory())


def _open_database(temporary: bool = False) -> sqlite3.Connection:
    # The default journal, unlike a write-ahead log, also works in a home directory on NFS.
    directory = get_cache_directory()
    with _wrap_errors():
        directory.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect("" if temporary else directory / _DATABASE_NAME, timeout=120)
        database.executescript(_SCHEMA)
    return database


@contextmanager
def _wrap_errors() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BncError(
            f"cannot use the cache in {get_cache_directory()}: {reason}; "
            "clear it with `bnc cache --clear`, or set BNC_CACHE_DIR to another directory"
        ) from error
