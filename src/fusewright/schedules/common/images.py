"""Which right operands are read as images. On a mobile GPU that sends them through the texture unit, and leaves
the load unit to the left operand. To a schedule an image is just another buffer."""

from typing import NoReturn

from fusewright.dtypes import F16, F32, DType
from fusewright.errors import UnsupportedError
from fusewright.fusion.region import Region
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.index import bounds, common_factor, specialise, volume
from fusewright.kernel.ops import PIXEL
from fusewright.machines.hardware import Hardware
from fusewright.schedules.common.arguments import Context, Packing

WEIGHT_WIDTH = 256  # This many pixels are a multiple of the pitch alignment of every known device.


def weight_image(anchor: Value, dtype: DType, packing: Packing, hardware: Hardware) -> int | None:
    """Return the width of the image that packed weights are read as, if they are."""
    pixels = specialise(volume((*packing.batch, *(digit.base for digit in packing.order)))) // PIXEL
    problem = _problem(dtype, pixels, hardware.image_rows * WEIGHT_WIDTH)
    if problem and _is_requested(anchor):
        _refuse(anchor, problem)
    by_default = hardware.simt and not hardware.has_shared_memory and hardware.images_over_buffers
    wanted = anchor.origin.tile.rhs_image if anchor.origin.tile else by_default
    return WEIGHT_WIDTH if wanted and not problem else None


def image_operands(region: Region, context: Context) -> set[Value]:
    """Find the tensors behind a right operand that is not constant, if the user asked for it to be an image."""
    if not isinstance(region.kind, p.Contract) or not _is_requested(anchor := region.anchors[0]):
        return set()
    rhs = anchor.operands[1]
    if rhs.stage is Stage.CONSTANT:
        return set()
    while rhs not in region.inputs:
        if not (varying := [x for x in rhs.operands if x.stage is Stage.RUN]):
            _refuse(anchor, "it is computed, not read from memory")
        rhs = varying[0]
    innermost = context.layouts.innermost(rhs)
    if innermost is None or common_factor(rhs.shape[innermost]) % PIXEL:
        _refuse(anchor, f"its innermost axis is not a multiple of {PIXEL}: its shape is {list(rhs.shape)}")
    if isinstance(rhs.op, p.Input) and rhs.op.strides:
        _refuse(anchor, "its array has padded strides or an offset")
    pixels = bounds(volume(rhs.shape))[1] // PIXEL
    if problem := _problem(context.stored_type(rhs), pixels, context.hardware.image_pixels):
        _refuse(anchor, problem)
    return {rhs}


def _is_requested(anchor: Value) -> bool:
    return bool(anchor.origin.tile and anchor.origin.tile.rhs_image)


def _problem(dtype: DType, pixels: int, most_pixels: int) -> str | None:
    if not most_pixels:
        return "the device has no OpenCL images"
    if dtype not in (F32, F16):
        return f"it is {dtype}, and images hold float32 or float16"
    return None if 0 < pixels <= most_pixels else f"it has {pixels} pixels, and the device allows 1 to {most_pixels}"


def _refuse(anchor: Value, problem: str) -> NoReturn:
    raise UnsupportedError(
        f"{anchor.origin.op} {anchor.origin.name!r}: the right-hand side cannot be read as an image: {problem}; "
        "use rhs_image=False"
    )
