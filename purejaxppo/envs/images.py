"""Infers which axes of an observation's array are an image's height and width."""

MIN_IMAGE_SIDE = 3

type ImageAxes = tuple[int, ...] | None
"""The height and width axes: empty if the array is not an image, and None if it is ambiguous."""


def infer_image_axes(shape: tuple[int, ...], channels_first: bool | None = None) -> ImageAxes:
    """Find two adjacent axes of `shape` that are an image's; all other axes are its channels.

    `channels_first` selects [..., H, W] if true and [..., H, W, C] if false.
    """
    rank = len(shape)
    candidates = [(i, i + 1) for i in range(rank - 1) if min(shape[i : i + 2]) >= MIN_IMAGE_SIDE]
    if channels_first is not None and rank >= 3:
        declared = (rank - 2, rank - 1) if channels_first else (rank - 3, rank - 2)
        return declared if declared in candidates else ()
    if len(candidates) < 2:
        return candidates[0] if candidates else ()
    if rank == 3:
        return _choose_layout(*shape)
    for i, j in candidates:
        if min(shape[i], shape[j]) > max(shape[:i] + shape[j + 1 :]):
            return i, j
    return None


def _choose_layout(first: int, middle: int, last: int) -> ImageAxes:
    """Decide between [H, W, C] and [C, H, W]."""
    if first == middle or last < min(first, middle):
        return 0, 1
    # A small grid with many feature planes, such as [4, 5, 26], also starts with its shortest
    # axis. So channels come first only before a roughly square or a much larger image.
    short_side, long_side = sorted((middle, last))
    if (
        first < short_side == long_side
        or (2 * first <= short_side and long_side <= 2 * short_side)
        or 4 * first <= short_side
    ):
        return 1, 2
    return None
