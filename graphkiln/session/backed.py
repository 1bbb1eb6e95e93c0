"""A compiled model whose source is at hand, so that ONNX Runtime can step in."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.errors import GraphKilnError
from graphkiln.runtime.model import Model
from graphkiln.session.binding import C
from graphkiln.session.builds import verify_on
from graphkiln.session.cache import Cache
from graphkiln.session.compiled import Compiled, Feeds
from graphkiln.session.interface import Interface, as_arrays
from graphkiln.session.notices import explain, report_refusal, say_once
from graphkiln.session.record import Record

_NUMBERS = re.compile(r"tensor\((bool|double|float|float16|u?int(8|16|32|64))\)")


class Backed(Compiled):
    """`open_original` returns ONNX Runtime's native session. It is opened only when needed."""

    def __init__(
        self,
        model: Model,
        interface: Interface,
        options: Any,
        cache: Cache,
        record: Record,
        open_original: Callable[[], Any],
    ) -> None:
        super().__init__(model, interface, options)
        self._cache, self._record, self._open_original = cache, record, open_original
        self._is_trusted = record.verified
        self._original = None if record.verified else open_original()
        self._opening, self._verifying = threading.Lock(), threading.Lock()

    def run(self, names: Sequence[str] | None, feeds: Feeds, options: Any) -> list[Any]:
        # The options may hold a LoRA adapter, which sets such initializers and cannot be read.
        may_adapt = options is not None and self.overridable_initializers
        if self._is_trusted and not may_adapt:
            return Compiled.run(self, names, feeds, options)
        if (original := self._find_original()) is None:
            return Compiled.run(self, names, feeds, options)
        feeds = as_arrays(feeds, self.model.inputs)
        results: list[Any] = original.run(names or self._names, feeds, options)
        if may_adapt:
            report_refusal(self._cache.source.name, "a run's options may override initializers")
        elif self.refusal is None:
            self._verify(feeds)
        return results

    def run_with_ort_values(self, feeds: Feeds, names: Sequence[str], options: Any) -> Any:
        """Python cannot make an OrtValue of strings or of a sequence, nor read one."""
        arguments = (*self.inputs_meta, *self.outputs_meta)
        if (
            all(_NUMBERS.fullmatch(argument.type) for argument in arguments)
            or not self._find_original()
        ):
            return super().run_with_ort_values(feeds, names, options)
        return self._find_original().run_with_ort_values(feeds, names, options)

    def __getattr__(self, name: str) -> Any:
        """Leave to ONNX Runtime the calls that are about its own workings."""
        if name.startswith("_") or not hasattr(C.InferenceSession, name):
            raise AttributeError(name)
        return getattr(self._find_original(), name)

    def _verify(self, feeds: Feeds) -> None:
        """Other threads meanwhile get ONNX Runtime's answers, as this one has."""
        sizes = [value.size for value in feeds.values() if isinstance(value, np.ndarray)]
        if (sizes and not any(sizes)) or not self._verifying.acquire(blocking=False):
            return
        try:
            if not self._is_trusted and self.refusal is None:
                verify_on(
                    {n: v for n, v in feeds.items() if v is not None}, self._cache, self._record
                )
                self._is_trusted, self._original = True, None
        except (GraphKilnError, OSError) as error:
            self.refusal = explain(error)
            report_refusal(self._cache.source.name, self.refusal)
        finally:
            self._verifying.release()

    def _settle(
        self, error: GraphKilnError, names: Sequence[str], feeds: Feeds, options: Any
    ) -> list[Any]:
        """ONNX Runtime may be the more lenient, and otherwise raises what its callers expect."""
        missing = any(
            a.name not in feeds and not a.type.startswith("optional") for a in self.inputs_meta
        )
        if missing or self.interface.rules_out(feeds) or not (original := self._find_original()):
            return super()._settle(error, names, feeds, options)
        results: list[Any] = original.run(names, dict(feeds), options)
        say_once(
            f"ONNX Runtime runs the inputs that the build of {self._cache.source.name} refuses"
        )
        return results

    def _find_original(self) -> Any:
        """Return None if the source's files no longer hold this model."""
        with self._opening:
            if self._original is None and self._cache.describes_source(self._record):
                self._original = self._open_original()
            return self._original
