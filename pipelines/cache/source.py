"""A model's source, read once, so that what is compiled is just what was hashed."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stepwell.pipelines.cache.contents import digest_of, pinned, serialized
from stepwell.pipelines.cache.declarations import Declarations
from stepwell.pipelines.cache.snapshots import SnapshotCache
from stepwell.pipelines.cache.store import cache_key
from stepwell.runtime.files.held import Held, held
from stepwell.runtime.files.permissions import is_public
from stepwell.runtime.files.pinned import PinnedFile
from stepwell.runtime.process.entries import enters_compiler, import_native
from stepwell.runtime.process.forks import forks_deferred
from stepwell.runtime.snapshot import Snapshot

if TYPE_CHECKING:
    import onnx

    from stepwell.dialects.onnx.loading.models import Source


class HashedSource:
    """It is parsed only if the cache does not know its declarations, or it is to be compiled."""

    @enters_compiler
    @forks_deferred()
    def __init__(self, source: Source) -> None:
        self.cache = SnapshotCache()
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.is_public = self.path is not None and is_public(self.path)
        self._content = _content(source := held(source), self.cache.largest)
        is_parsed = hasattr(source, "SerializeToString") and not isinstance(self._content, Held)
        self._unparsed = source if is_parsed or self._content is None else self._content
        self._parsed: onnx.ModelProto | None = None
        self._declarations: Declarations | None = None
        self._is_known = False
        self.key = None if self._content is None else _key(self._content)
        """None if it could not be hashed, or is too large for the cache."""

    def is_known(self) -> bool:
        """Whether the cache has its declarations."""
        if self.key and not self._is_known and (cached := self.cache.get(self.key)):
            self._is_known, self._declarations = True, Declarations.from_fields(cached.fields)
        return self._is_known

    @property
    def declarations(self) -> Declarations:
        if self._declarations is None and not self.is_known():
            self._declarations = self._declared()
        assert self._declarations
        return self._declarations

    def for_compiler(self) -> onnx.ModelProto:
        """It can read its weights for as long as this object lives."""
        if self._parsed is None:
            self._parsed = _load(self._unparsed)
        return self._parsed

    def reloader(self) -> Callable[[], onnx.ModelProto]:
        """It holds the bytes or the open file, and so needs nothing to stay at their path."""
        content = self._content
        assert content, "it was not hashed"
        if isinstance(content, PinnedFile):
            content = PinnedFile(content.path.absolute(), content.content)
        return functools.partial(_load, content)

    def store_declarations(self) -> None:
        if self.key and not self._is_known:
            self.cache.put(self.key, Snapshot(self.declarations.fields(), ()), self.is_public)

    @enters_compiler
    @forks_deferred()
    def _declared(self) -> Declarations:
        return Declarations.of(self.for_compiler())


def _content(source: Source, largest: int) -> PinnedFile | Held | bytes | None:
    if isinstance(source, Held):
        return source if source.size <= largest else None
    if isinstance(source, str | os.PathLike):
        return pinned(source, largest)
    content = serialized(source) if largest else None
    return held(content) if content and len(content) <= largest else None


def _key(content: PinnedFile | Held | bytes) -> str:
    if isinstance(content, Held):
        return cache_key("declarations", False, content.digest())
    if isinstance(content, bytes):
        return cache_key("declarations", False, digest_of(content))
    is_text = content.path.suffix.lower() == ".onnxtxt"
    return cache_key("declarations", is_text, digest_of(content.content))


def _load(source: Source) -> onnx.ModelProto:
    model: onnx.ModelProto = import_native("stepwell.dialects.onnx.loading.models").load_model(
        source
    )
    return model
