"""The options of sessions and runs. Most steer onnxruntime's own machinery and cannot change a result, so they are
only kept. Those that could, and that nothing here implements, are refused."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from fusewright.onnxruntime import errors


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0  # With 0, all usable cores work.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    sizes: dict[str, int] = field(default_factory=dict)

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.sizes[name] = size

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(f"{path} holds kernels for onnxruntime; define the operators as sketch functions")

    def add_initializer(self, *_: object) -> NoReturn:
        raise errors.NotImplemented("weights come only from the model and its external data; save them there")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(slots=True)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    terminate: bool = False  # This is read only when a run starts.

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._entry
