"""`InferenceSession`."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusewright.api.load import open_model
from fusewright.api.model import Model
from fusewright.dtypes import Array
from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.onnx import OnnxSource
from fusewright.frontends.onnx.metadata import ModelMetadata
from fusewright.onnxruntime import errors
from fusewright.onnxruntime.binding import IOBinding
from fusewright.onnxruntime.options import RunOptions, SessionOptions
from fusewright.onnxruntime.providers import Providers, Requests, chosen, device_of
from fusewright.onnxruntime.values import OrtValue, type_name
from fusewright.runtime.options import Options
from fusewright.runtime.source import TensorInfo

__all__ = ["DEFAULTS", "InferenceSession", "ModelMetadata", "NodeArg"]

log = logging.getLogger(__name__)

DEFAULTS: dict[str, Any] = {}  # `install` was given these options for `fusewright.load`.


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """It compiles for inputs of any size when it is made, so that no run has to. `model` is the `fusewright.Model`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Requests = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)  # Optimum reads this.
        if self._model_path is not None and not os.path.isfile(self._model_path):
            raise errors.NoSuchFile(f"there is no file {self._model_path}")
        self._options = sess_options or SessionOptions()
        if self._options.optimized_model_filepath or self._options.enable_profiling:
            warnings.warn("no optimized model and no profile is written; see `fusewright explain`", stacklevel=2)
        try:
            source = open_model(path_or_bytes).source
        except Error as error:
            raise errors.translated(error) from None
        if not isinstance(source, OnnxSource):
            raise errors.InvalidProtobuf("the model is not an ONNX file; open it with fusewright.load")
        self._source, self._metadata = source, source.metadata()
        self._types = [(name, info.dtype) for name, info in source.inputs.items()]
        self._scalars = [name for name, info in source.inputs.items() if info.shape == ()]
        self._objects = bool(source.map_keys) or any(info.labels for info in source.outputs.values())
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Requests = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        wanted = chosen(providers, provider_options)
        options = Options(device=device_of(wanted), threads=self._options.intra_op_num_threads or None)
        try:
            self.model = self._compiled(replace(options, **DEFAULTS))
        except Error as error:
            raise errors.translated(error) from None
        self._providers = wanted

    def _compiled(self, given: Options) -> Model:
        names = {size for info in self._source.inputs.values() for size in info.shape or ()}
        sizes = {name: size for name, size in getattr(self._options, "sizes", {}).items() if name in names}
        try:
            return Model(self._source, replace(given, sizes=given.sizes or sizes or "any"))
        except UnsupportedError as error:
            model = Model(self._source, replace(given, sizes=None))
            log.warning("%s will compile when it runs, as it cannot for all sizes: %s", self._model_path, error)
            return model

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        results = self._run(output_names, input_feed, run_options)
        results = results if self.model.device == "cpu" else [OrtValue(result).numpy() for result in results]
        return list(map(self._as_objects, output_names or self.model.outputs, results)) if self._objects else results

    def _as_objects(self, name: str, x: Array) -> Any:
        """onnxruntime gives maps as dicts, and strings as an array of Python's own."""
        if keys := self._source.map_keys.get(name):
            return [dict(zip(keys, row)) for row in x.tolist()]
        return x.astype(object) if x.dtype.kind == "U" else x

    def _run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        if options and options.terminate:
            raise errors.Fail("the run options ask to terminate")
        for name, dtype in self._types:
            if type(x := feed.get(name)) is not np.ndarray or x.dtype != dtype or (x.ndim and name in self._scalars):
                feed = self._checked(feed)
                break
        try:
            results = self.model.run(feed if len(feed) == len(self._types) else self._checked(feed))
        except Error as error:
            raise errors.translated(error, running=True) from None
        try:
            return [results[name] for name in names] if names else list(results.values())
        except KeyError as error:
            raise errors.InvalidArgument(f"{error} is not among the outputs {list(results)}") from None

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """As in onnxruntime, lists are converted but arrays are not, and a scalar may come as a vector of one."""
        given = {name: x.array if isinstance(x, OrtValue) else x for name, x in feed.items() if x is not None}
        if missing := [name for name in self.model.inputs if name not in given]:
            raise ValueError(f"the inputs {missing} are missing from the input feed, which has {list(given)}")
        for name, dtype in self._types:
            if isinstance(x := given[name], np.ndarray) and x.dtype != dtype:
                raise errors.InvalidArgument(f"input {name!r} is a {type_name(x.dtype)}; expected {type_name(dtype)}")
            if name in self._scalars and isinstance(x, np.ndarray) and x.size == 1:
                given[name] = x.reshape(())
        return given

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        def work() -> None:
            try:
                results, fault = self.run(output_names, input_feed, run_options), ""
            except (Error, ValueError) as error:
                results, fault = [], str(error)
            callback(results, user_data, fault)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.output_names:
            raise errors.InvalidArgument("no output is bound")
        iobinding.deliver(self.run_with_ort_values(iobinding.output_names, iobinding.inputs, run_options))
        iobinding.synchronize_outputs()

    def _described(self, tensors: Mapping[str, TensorInfo]) -> list[NodeArg]:
        return [NodeArg(name, self._type_of(name, x), self._source.stated_shape(name)) for name, x in tensors.items()]

    def _type_of(self, name: str, info: TensorInfo) -> str:
        if keys := self._source.map_keys.get(name):
            return f"seq(map({'string' if isinstance(keys[0], str) else 'int64'},tensor(float)))"
        return type_name("string" if info.labels else info.dtype)

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self.model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._described(self.model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none: an initializer is a constant, even if the file also lists it as an input."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> Providers:
        return self._providers

    def disable_fallback(self) -> None:
        """A run never falls back to another device."""

    enable_fallback = disable_fallback
