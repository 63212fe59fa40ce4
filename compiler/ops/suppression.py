"""Non-maximum suppression: of boxes that overlap, a detector keeps the one with the best score."""

from collections.abc import Sequence

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, const, equal, index, maximum, minimum, select, trusted_index
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, declare, procedure, require
from compiler.ops.common import one_of, piecewise, require_shape, scalar, scalar_or, show, single_size
from compiler.ops.filtering import positions_where
from compiler.ops.registry import operator
from compiler.ops.sorting import by_key, heap_sort

_NO_BOX = -1


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Buffer,
    scores: Buffer,
    iou_threshold: Buffer | None = None,
    score_threshold: Buffer | None = None,
    *,
    max_output_boxes_per_class: Sequence[Size] | Size = 0,
    center_point_box: int = 0,
) -> Buffer:
    """Each class of each image fills a row of slots on its own. The slots in use are then listed."""
    require(scores.rank == 3, f"the scores must have shape [images, classes, boxes], but have {show(scores.shape)}")
    images, classes, count = scores.shape
    require_shape(boxes, [images, count, 4], "the boxes")
    corners = _corners(boxes, centred=bool(one_of("center_point_box", center_point_box, [0, 1])))
    most_overlap = scalar_or(iou_threshold, const(0, scores.dtype))
    quota = sizes.clamp(single_size(max_output_boxes_per_class or 0), 0, count)
    slots = declare(DType.INT64, [images, classes, quota])

    with procedure(slots) as b, b.tasks("row", [images, classes]) as (image, label):
        candidates, found = b.allocate("candidates", DType.INT64, [count]), b.local("found", index(0))
        with b.loop("box", count) as box:
            score = scores[image, label, box]
            with b.when(score > scalar(score_threshold) if score_threshold and score_threshold.size != 0 else TRUE):
                b.store(candidates[trusted_index(found, count)], box)
                b.assign(found, found + 1)

        def candidate(n: Size) -> Size:
            return trusted_index(candidates[n], count)

        total = b.let("total", trusted_index(found, count + 1), count + 1)
        ranked = heap_sort(b, total, total, by_key(lambda n: scores[image, label, candidate(n)], descending=True))
        with b.loop("slot", quota) as slot:
            b.store(slots[image, label, slot], _NO_BOX)

        rank, kept = b.local("rank", index(0)), b.local("kept", index(0))
        with b.repeat_while((rank < total) & (kept < quota)):
            box = b.let("box", candidate(ranked(trusted_index(rank, total))), count)
            passed = b.local("passed", index(0))
            rival = trusted_index(slots[image, label, trusted_index(passed, quota)], count)
            is_clear = b.local("is_clear", TRUE)
            with b.repeat_while(is_clear & (passed < kept)):
                b.assign(is_clear, ~_overlap_exceeds(corners, (image, box), (image, rival), most_overlap))
                b.assign(passed, passed + 1)
            with b.when(is_clear):
                b.store(slots[image, label, trusted_index(kept, quota)], box)
                b.assign(kept, kept + 1)
            b.assign(rank, rank + 1)

    selected, nth = positions_where(slots.size, lambda offset: ~equal(slots[unflatten(offset, slots.shape)], _NO_BOX))

    def entry(i: Shape) -> Expr:
        at = unflatten(nth(i[0]), slots.shape)
        return piecewise(i[1], [1, 1, 1], lambda column, _: [index(at[0]), index(at[1]), slots[at]][column])

    return compute([selected, 3], entry)


def _corners(boxes: Buffer, *, centred: bool) -> Buffer:
    """Returns each box's low and high end along each of its two axes, indexed as `[image, box, end, axis]`."""

    def end(i: Shape) -> Expr:
        image, box, which, axis = i
        first, second = boxes[image, box, axis], boxes[image, box, axis + 2]
        if centred:
            return select(equal(which, 0), first - second / 2, first + second / 2)
        return select(equal(which, 0), minimum(first, second), maximum(first, second))

    return compute([*boxes.shape[:2], 2, 2], end)


def _overlap_exceeds(corners: Buffer, one: Shape, other: Shape, threshold: Expr) -> Expr:
    """Whether the boxes meet, and their intersection over their union is above the threshold."""

    def shared_area(a: Shape, b: Shape) -> Expr:
        lows = [maximum(corners[(*a, 0, axis)], corners[(*b, 0, axis)]) for axis in range(2)]
        highs = [minimum(corners[(*a, 1, axis)], corners[(*b, 1, axis)]) for axis in range(2)]
        return maximum(highs[0] - lows[0], 0) * maximum(highs[1] - lows[1], 0)

    intersection = shared_area(one, other)
    union = shared_area(one, one) + shared_area(other, other) - intersection
    return (intersection > 0) & (intersection / union > threshold)
