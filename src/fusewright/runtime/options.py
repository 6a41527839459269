"""The keywords that `load`, `Sketch.compile` and `jit` share."""

from dataclasses import dataclass
from typing import Any

from fusewright.dtypes import DType, as_dtype
from fusewright.errors import InputError, UnsupportedError
from fusewright.runtime.sizes import as_ranges

PRECISIONS = None, "float32", "float16", "bfloat16", "float8"


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    precision: str | None = None
    fuse: bool = True
    tune: bool = False
    threads: int | None = None
    sizes: Any = None  # Checking makes `Ranges` of this.

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise UnsupportedError(
                f"precision {self.precision!r} is not implemented; use None, 'float16', 'bfloat16' or 'float8'"
            )
        for name in ("fuse", "tune"):
            if (flag := getattr(self, name)) not in (False, True):
                raise InputError(f"{name} must be True or False, not {flag!r}")
            object.__setattr__(self, name, bool(flag))
        if self.sizes is not None:
            object.__setattr__(self, "sizes", as_ranges(self.sizes))

    @property
    def float8(self) -> bool:
        return self.precision == "float8"

    @property
    def narrow_type(self) -> DType | None:
        """Only the operands of large GEMMs have 8 bits; beside them, tensors have 16."""
        name = "float16" if self.float8 else self.precision
        return None if name in (None, "float32") else as_dtype(name)
