"""The keywords that `load`, `Sketch.compile` and `jit` share."""

from dataclasses import dataclass

from fusewright.dtypes import BF16, F16, DType
from fusewright.errors import UnsupportedError

PRECISIONS = {None: None, "float32": None, "float16": F16, "bfloat16": BF16}


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    precision: str | None = None
    fuse: bool = True
    tune: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise UnsupportedError(
                f"precision {self.precision!r} is not implemented; use None, 'float16' or 'bfloat16'"
            )

    @property
    def narrow_type(self) -> DType | None:
        return PRECISIONS[self.precision]
