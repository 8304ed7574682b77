"""Which daemon opens which camera, as pure functions of the cameras' loads and the daemons' cores."""

import bisect
from collections import Counter
from collections.abc import Mapping

# A daemon is underused when its load for each core is below this share of another's. Balancing starts at the first
# and goes on to the second, so that noise in the measurements doesn't start it again.
UNEVEN, EVEN = 0.7, 0.85
# A camera moves only if it fills at most this share of the gap between two daemons, so it has no cause to move back.
GAP_SHARE = 0.75
# However light they are. A daemon decodes a limited number of sources, and producers may need some of those.
MOST_CAMERAS = 256


def place(loads: Mapping[str, float], cores: Mapping[str, float], placed: Mapping[str, str]) -> dict[str, str]:
    """A daemon of `cores` for each camera of `loads`. A camera that has one in `placed` stays there."""
    result = {camera: placed[camera] for camera in loads if placed.get(camera) in cores}
    totals, counts = dict.fromkeys(cores, 0.0), Counter(result.values())
    for camera, daemon in result.items():
        totals[daemon] += loads[camera]
    for camera in sorted((camera for camera in loads if camera not in result), key=loads.__getitem__, reverse=True):
        *_, daemon = min(
            (max(counts[daemon] + 1, MOST_CAMERAS), (total + loads[camera]) / cores[daemon], daemon)
            for daemon, total in totals.items()
        )
        result[camera] = daemon
        counts[daemon] += 1
        totals[daemon] += loads[camera]
    return result


def balance(loads: Mapping[str, float], cores: Mapping[str, float], placed: Mapping[str, str]) -> dict[str, str]:
    """Moves a few cameras between the daemons of `cores`, if those are uneven. Loads must be above zero."""
    result = dict(placed)
    held: dict[str, list[tuple[float, str]]] = {daemon: [] for daemon in cores}  # The lightest first.
    for camera, daemon in placed.items():
        if daemon in held:
            bisect.insort(held[daemon], (loads[camera], camera))
    use = {daemon: sum(load for load, _ in held[daemon]) / cores[daemon] for daemon in cores}

    def fits(load: float, giver: str, taker: str) -> bool:
        return load / cores[taker] <= GAP_SHARE * (use[giver] - use[taker])

    def uneven_pair(share: float) -> tuple[str, str] | None:
        ranked = sorted(use, key=use.__getitem__)
        for giver in reversed(ranked):
            for taker in ranked if held[giver] else ():
                if use[taker] >= share * use[giver]:
                    break
                if len(held[taker]) < MOST_CAMERAS and fits(held[giver][0][0], giver, taker):
                    return giver, taker
        return None

    pair = uneven_pair(UNEVEN)
    while pair:
        giver, taker = pair
        _, load, camera = min(
            (max(use[giver] - load / cores[giver], use[taker] + load / cores[taker]), load, camera)
            for load, camera in held[giver]
            if fits(load, giver, taker)
        )
        held[giver].remove((load, camera))
        bisect.insort(held[taker], (load, camera))
        use[giver] -= load / cores[giver]
        use[taker] += load / cores[taker]
        result[camera] = taker
        pair = uneven_pair(EVEN)
    return result
