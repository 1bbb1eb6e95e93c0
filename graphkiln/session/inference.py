"""`graphkiln.InferenceSession`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.runtime.frameworks.onnx_runtime import OriginalSession, ort
from graphkiln.runtime.model import load
from graphkiln.session import options
from graphkiln.session.backed import Backed
from graphkiln.session.binding import Binding, C
from graphkiln.session.builds import load_or_build
from graphkiln.session.cache import Cache
from graphkiln.session.compiled import Compiled, Feeds
from graphkiln.session.interface import Interface
from graphkiln.session.notices import explain, report_refusal
from graphkiln.session.source import Source

python_api = ort.capi.onnxruntime_inference_collection


class InferenceSession(python_api.InferenceSession):  # type: ignore[misc,name-defined]
    """ONNX Runtime's session, with the same arguments and methods, on a model that we compile.

    The first use of a model's content compiles and verifies it, and later ones find it in the
    cache. A .kiln file is opened as it is. What cannot be compiled or verified, ONNX Runtime runs.
    """

    _refusal: str | None = None

    @property
    def fallback_reason(self) -> str | None:
        """Why ONNX Runtime runs this model, or None if GraphKiln does."""
        return self._sess.refusal if isinstance(self._sess, Compiled) else self._refusal

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> Any:
        if not isinstance(self._sess, Compiled):
            return super().run(output_names, input_feed, run_options)
        try:
            return self._sess.run(output_names, input_feed, run_options)
        except Exception:  # Checking first would add a tenth to a small model's time.
            self._validate_input(list(input_feed.keys()))
            raise

    def _create_inference_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        """ONNX Runtime calls this from `__init__` and from `set_providers`."""
        self._fallback_providers = [options.CPU]
        source = Source(
            Path(self._model_path).absolute() if self._model_path else self._model_bytes or b""
        )
        settings = self._sess_options or ort.SessionOptions()
        names, _ = python_api.check_and_normalize_provider_args(
            providers, provider_options, C.get_all_providers()
        )
        needs = options.needing_onnxruntime(settings, names)
        needs += ["read_config_from_model"] * self._read_config_from_model
        try:
            if source.is_compiled:
                session = _open_compiled(source, settings)
            elif needs:
                raise RequestError(f"the session asks for {needs[0]}")
            else:
                session = _open_source(source, settings, given=self._sess_options is not None)
        except (GraphKilnError, OSError) as error:
            self._refusal = explain(error)
        else:
            options.report_idle(
                settings, [*needs, *["disabled_optimizers"] * bool(disabled_optimizers)]
            )
            self._bind_session(session)
            return
        # This raises ONNX Runtime's own exception for a bad model, and then nothing is to be said.
        super()._create_inference_session(providers, provider_options, disabled_optimizers)
        report_refusal(source.name, self._refusal)


def _open_compiled(source: Source, settings: Any) -> Compiled:
    try:
        with source.as_file() as path:
            model = load(path, options.count_threads(settings))
    except (GraphKilnError, OSError) as error:
        raise C.InvalidProtobuf(f"[ONNXRuntimeError] : 7 : INVALID_PROTOBUF : {error}") from None
    return Compiled(model, Interface.of_compiled(model), settings)


def _open_source(source: Source, settings: Any, given: bool) -> Compiled:
    cache = Cache(source)
    record, model = load_or_build(cache, options.count_threads(settings))
    interface = Interface.of_source(record, options.probe(settings, record) if given else {})
    original = partial(_open_original, source, settings)
    return Backed(model, interface, settings, cache, record, original)


def _open_original(source: Source, settings: Any) -> Any:
    return OriginalSession(source.content, settings, [options.CPU], enable_fallback=False)._sess


def _make_binding(session: Any) -> Any:
    is_ours = isinstance(session, Compiled)
    return Binding(session.interface) if is_ours else ort.SessionIOBinding(session)


# `onnxruntime.IOBinding(session)` calls this, and the native class takes only a native session.
C.SessionIOBinding = _make_binding
