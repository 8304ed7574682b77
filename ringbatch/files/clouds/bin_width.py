"""Finds how many float32 make a point of a .bin file, which has no header to say so.

A cloud's columns hold different kinds of value. So the right width sorts the values into columns that are each alike
within themselves, and a wrong one mixes them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# KITTI has 4 columns, nuScenes and Lyft 5, Waymo and ScanNet 6, and radars 7. A wider file needs `fields`.
_USUAL, _WIDEST = range(3, 8), 16
_STRETCH = 720_720  # Every width up to the widest divides it.
_MOST_VALUES = 1 << 15


def width_of(values: NDArray[Any], stated: int | None, before: int | None) -> int:
    """`stated` is how many columns the user asks for, and `before` the width of the folder's last file."""
    first = values[:_MOST_VALUES]
    if np.mean(np.isfinite(first) & (first < -1e12)) > 0.01:  # As the low half of many a float64 is.
        raise ValueError("its values are not float32, and may be float64. Save it with astype(np.float32), or as .npy")
    gains, noise = _gains(values)
    best = max(gains.values())
    sorting = [width for width, gain in gains.items() if gain >= 0.75 * best - noise]
    # A lidar whose beams take turns has points of several kinds, so a multiple of its width sorts its values better.
    fitting = [w for w in gains if w in sorting or (not sorting[0] % w and _sweeps(values, w))]
    for given in before, stated:
        if given and not len(values) % given and (given in fitting or given > _WIDEST):
            return given
    usual = [width for width in fitting if width in _USUAL]
    if best > 4 * noise and usual and all(width % sorting[0] == 0 for width in usual):
        usual = usual[:1]
    whole = [width for width in usual if not len(values) % width]
    if len(whole) == 1:
        return whole[0]
    if usual and not whole:
        raise ValueError(f"{values.nbytes} bytes are not whole points of {' or '.join(map(str, usual))} float32")
    likely = whole or [width for width in fitting if not len(values) % width] or fitting
    names = ",".join(["x", "y", "z", "intensity", *(f"c{at}" for at in range(4, _WIDEST))][: likely[0]])
    raise ValueError(
        f"a point may have {' or '.join(map(str, likely))} float32. Name all its columns, as with fields {names}"
    )


def _sweeps(values: NDArray[Any], width: int) -> bool:
    """Whether each point's x and y are near those of the point before, by rank."""
    points = values[: len(values) // width * width].reshape(-1, width)[:, :2]
    pairs = np.stack([points[:-1], points[1:]])[:, :: 1 + len(values) // _MOST_VALUES]
    before, after = pairs.argsort(1).argsort(1)
    return bool((np.abs(before - after).mean(0) < 0.2 * len(before)).all())


def _gains(values: NDArray[Any]) -> tuple[dict[int, float], float]:
    """For each width, how much nearer in rank two values are within a column. With it comes what chance can add."""
    if len(values) < 2 * _WIDEST:
        return dict.fromkeys(range(3, _WIDEST + 1), 0.0), 1.0
    places = np.arange(len(values))
    if len(values) > _MOST_VALUES:  # A stride that no width shares a factor with visits every column equally.
        stride = next(n for n in range(len(values) // _MOST_VALUES, len(values)) if np.gcd(n, _STRETCH) == 1)
        places = places[::stride]
    order = np.argsort(sample := values[places])
    ranks, places = np.searchsorted(sample[order], sample[order]) / len(sample), places[order]
    spread = _spread(ranks)
    return {
        width: spread - float(np.mean([_spread(ranks[columns == at]) for at in range(width)]))
        for width, columns in ((width, places % width) for width in range(3, _WIDEST + 1))
    }, 4 / len(sample)


def _spread(ranks: NDArray[Any]) -> float:
    """The mean distance between two of these, which are sorted."""
    count = len(ranks)
    return float((ranks * np.arange(1 - count, count, 2)).sum() * 2 / (count * (count - 1)))
