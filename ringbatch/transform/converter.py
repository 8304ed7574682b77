"""Converts one image into its slot, with the fastest kernel that the slot's device has."""

import importlib
import logging
import operator

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.frames.arrays import Array, as_array
from ringbatch.frames.chunk import GpuWork
from ringbatch.frames.spec import Field, notation
from ringbatch.runtime.graph_capture import RelaxedCaptureMode
from ringbatch.transform import host_kernel
from ringbatch.transform.image import Image, dtype_name
from ringbatch.transform.levels import Levels, clamping_warning, levels_for
from ringbatch.transform.plan import KERNEL_TYPES, Plan
from ringbatch.transform.recipe import Recipe
from ringbatch.transform.view import Box

log = logging.getLogger("ringbatch")

# Many more than a stream has kinds of camera. Crops seldom repeat, and get no place.
_MAX_PLANS = 256


class Converter:
    """Several threads may use one at once. Torch is imported only for a GPU, or for what the C kernel can't do."""

    def __init__(self, recipe: Recipe, field: Field) -> None:
        self._recipe, self._field = recipe, field
        self._out_dtypes = field.dtype, field.carrier.name
        self._levels: dict[tuple[object, ...], Levels] = {}  # Its keys can take few values.
        self._plans: dict[tuple[object, ...], Plan] = {}

    def convert(self, image: Image | Array, out: Array, crop: Box | None = None, gpu: GpuWork | None = None) -> None:
        """`crop` is the top, left, height and width of a part of the image, which then stands for the whole.

        An image of another size is stretched even if `resize` is "none": refusing it is the check's job.
        On a GPU the work is queued through `gpu`, or else on the caller's current stream.
        """
        image, field = Image.of(image, self._recipe), self._field
        if gpu:
            image = image.with_planes([gpu.fetch(plane) for plane in image.planes])
        plan = self.plan(image, crop)
        if out.shape != field.shape or dtype_name(out) not in self._out_dtypes:
            raise FrameError(
                f"a converted frame is {field}, so it can't go into {notation(dtype_name(out), out.shape)}."
            )
        if not isinstance(out, np.ndarray) and out.is_cuda:
            _convert_on_gpu(image, out, plan, gpu)
        elif host_kernel.KERNELS and plan.suits_kernels:
            host_kernel.convert(image.on_host(), as_array(out, field)[1], plan)
        else:
            from ringbatch.transform import reference

            reference.convert(image, out, plan)

    def plan(self, image: Image, crop: Box | None = None) -> Plan:
        """For an image that `Image.of` gave."""
        dtype, size = image.planes[0].dtype, image.size
        key = image.color, dtype, image.bits, image.matrix, image.full_range, size, image.view
        if crop is None and (plan := self._plans.get(key)):
            return plan
        recipe, field, swapped = self._recipe, self._field, not getattr(dtype, "isnative", True)
        geometry = recipe.geometry(size, field.shape[1:], _checked_crop(crop, size), image.view)
        levels, interpolation = self._levels_for(image), recipe.interpolation_for(image.is_depth)
        plan = Plan(recipe, field, image.color, image.dtype, swapped, size, geometry, levels, interpolation)
        if crop is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _levels_for(self, image: Image) -> Levels:
        key = image.color, image.dtype, image.bits, image.matrix, bool(image.full_range)
        if not (levels := self._levels.get(key)):
            levels = self._levels[key] = levels_for(image, self._recipe, self._field)
            if warning := clamping_warning(image, levels, self._field):
                log.warning("convert: %s", warning)
        return levels


def warm_up_host(field: Field) -> None:
    """Loads torch if it may have to do the work, since a camera's first second of pictures would wait for that."""
    if not host_kernel.KERNELS or field.dtype not in KERNEL_TYPES:
        importlib.import_module("ringbatch.transform.reference")


def _convert_on_gpu(image: Image, out: Array, plan: Plan, gpu: GpuWork | None) -> None:
    from ringbatch.transform import cuda_kernel, reference

    kernel = cuda_kernel.kernel_for(out.device) if plan.suits_kernels else None
    if kernel and gpu:
        return gpu.launch(kernel.for_all(out), cuda_kernel.packed_job(image, out, plan))
    with RelaxedCaptureMode():
        (kernel.convert if kernel else reference.convert)(image, out, plan)


def _checked_crop(crop: Box | None, size: tuple[int, int]) -> Box | None:
    if crop is None:
        return None
    try:
        top, left, height, width = map(operator.index, crop)
        if 0 <= top < top + height <= size[0] and 0 <= left < left + width <= size[1]:
            return top, left, height, width
    except (TypeError, ValueError):
        pass
    raise FrameError(
        f"a crop is the top, left, height and width of whole pixels inside the image, which is {size[0]} high and "
        f"{size[1]} wide, not {quoted(crop)}."
    )
