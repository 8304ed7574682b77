"""Which daemon gets which camera, and when cameras move. No Ray is started."""

import itertools
import random
from collections import Counter

import pytest

from ringbatch.cluster.camera_plan import REST, CameraPlan, Daemon
from ringbatch.cluster.placement import EVEN, GAP_SHARE, MOST_CAMERAS, UNEVEN, balance, place

SEEDS = range(12)
DARK = {"state": "reconnecting", "cpu": 0.0}


def fleet(seed):
    """Hundreds of cameras of four kinds, and daemons of three sizes."""
    rng = random.Random(seed)
    loads = {
        f"cam{n}": rng.choice([0.02, 0.05, 0.1, 0.4]) * rng.uniform(0.8, 1.2) for n in range(rng.randint(200, 600))
    }
    return rng, loads, {f"d{n}": rng.choice([4, 8, 16]) for n in range(rng.randint(3, 20))}


def use(loads, cores, placed):
    totals = Counter()
    for camera, daemon in placed.items():
        totals[daemon] += loads[camera]
    return {daemon: totals[daemon] / cores[daemon] for daemon in cores}


def moved(before, after):
    return {camera for camera in before.keys() & after.keys() if before[camera] != after[camera]}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_daemon_is_busier_than_the_average_by_more_than_one_camera(seed):
    _, loads, cores = fleet(seed)
    placed = place(loads, cores, {})
    assert placed.keys() == loads.keys()
    average = sum(loads.values()) / sum(cores.values())
    assert max(use(loads, cores, placed).values()) <= average + max(loads.values()) / min(cores.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_deaths_and_reloads_move_only_the_cameras_that_have_lost_their_daemon(seed):
    rng, loads, cores = fleet(seed)
    before, dead = place(loads, cores, {}), rng.sample(sorted(cores), 2)
    loads = {camera: load for camera, load in loads.items() if rng.random() < 0.8} | {f"new{n}": 0.1 for n in range(50)}
    after = place(loads, {daemon: cores[daemon] for daemon in cores if daemon not in dead}, before)
    assert after.keys() == loads.keys() and not set(after.values()) & set(dead)
    assert moved(before, after) == {camera for camera in loads if before.get(camera) in dead}


@pytest.mark.parametrize("seed", SEEDS)
def test_balancing_ends_even_and_then_moves_nothing(seed):
    rng, loads, cores = fleet(seed)
    before = {camera: rng.choice(sorted(cores)[:-1]) for camera in loads}
    after = balance(loads, cores, before)
    used = use(loads, cores, after)
    assert max(used.values()) <= max(use(loads, cores, before).values()) and min(used.values()) > 0
    for (camera, giver), taker in itertools.product(after.items(), cores):
        close = used[taker] >= EVEN * used[giver] - 1e-9
        assert close or loads[camera] / cores[taker] > GAP_SHARE * (used[giver] - used[taker]) - 1e-9
    assert balance(loads, cores, after) == after


@pytest.mark.parametrize("seed", SEEDS)
def test_a_new_daemon_is_filled_with_no_more_moves_than_its_share_of_the_cameras(seed):
    _, loads, cores = fleet(seed)
    before = place(loads, cores, {})
    after = balance(loads, cores := cores | {"new": 8}, before)
    used = use(loads, cores, after)
    assert used["new"] >= UNEVEN * max(used.values())
    assert len(moved(before, after)) <= len(loads) * cores["new"] / sum(cores.values())


@pytest.mark.parametrize(("daemons", "moves"), [(2, 200), (3, 150), (20, 26)])
def test_equal_cameras_move_only_to_the_new_daemon(daemons, moves):
    loads, cores = {f"cam{n}": 0.1 for n in range(600)}, {f"d{n}": 8 for n in range(daemons)}
    before = place(loads, cores, {})
    after = balance(loads, cores | {"new": 8}, before)
    assert {after[camera] for camera in moved(before, after)} == {"new"}
    assert EVEN * moves <= len(moved(before, after)) <= moves


def test_a_camera_that_fills_a_daemon_alone_does_not_keep_the_others_moving():
    loads = {"huge": 50.0} | {f"cam{n}": 0.1 for n in range(200)}
    placed = place(loads, cores := dict.fromkeys("abc", 8), {})
    noisy = {camera: load * (1.1 if placed[camera] == "b" else 1) for camera, load in loads.items()}
    assert balance(noisy, cores, placed) == placed


def test_light_cameras_do_not_pile_up_beyond_what_a_daemon_can_open():
    loads, cores = {f"cam{n}": 0.01 for n in range(500)}, {"large": 64, "small": 2}
    placed = place(loads, cores, {})
    assert Counter(placed.values())["large"] == MOST_CAMERAS and balance(loads, cores, placed) == placed


class Simulation:
    """Daemons that open whatever the plan gave them a second ago."""

    def __init__(self, costs, daemons):
        self.costs, self.plan, self.now = costs, CameraPlan(), 0
        self.daemons = {name: {} for name in daemons}
        self.unplugged, self.noise, self.rng = set(), 0.0, random.Random(0)

    def reports(self):
        cameras = {name: {} for name in self.daemons}
        for camera, name in self.plan.daemons.items():
            if name in cameras and camera in self.costs and not self.daemons[name].get("refusing"):
                cpu = self.costs[camera] * (1 + self.rng.uniform(-self.noise, self.noise))
                cameras[name][camera] = DARK if camera in self.unplugged else {"state": "live", "cpu": cpu}
        return {name: Daemon(8, cameras[name], **options) for name, options in self.daemons.items()}

    def run(self, seconds):
        for self.now in range(self.now + 1, self.now + seconds + 1):  # noqa: B020
            self.plan.update(self.costs, self.reports(), self.now)
        return Counter(self.plan.daemons.values())


def test_cameras_are_spread_by_what_they_are_measured_to_cost_and_noise_moves_none():
    fleet = Simulation({f"cam{n}": 0.4 if n % 4 == 0 else 0.04 for n in range(120)}, "abcd")
    fleet.noise = 0.5
    assert fleet.run(1) == dict.fromkeys("abcd", 30)
    cores = dict.fromkeys("abcd", 8)
    assert max((used := use(fleet.costs, cores, fleet.plan.daemons)).values()) > 9 * min(used.values())
    fleet.run(60)
    assert min((used := use(fleet.costs, cores, fleet.plan.daemons)).values()) > UNEVEN * max(used.values())
    assert (moves := fleet.plan.moves) <= 30
    fleet.run(300)
    assert fleet.plan.moves == moves


def test_cameras_that_go_dark_keep_their_room():
    fleet = Simulation({f"cam{n}": 0.1 for n in range(20)}, "ab")
    fleet.run(30)
    fleet.unplugged = {camera for camera, name in fleet.plan.daemons.items() if name == "a"}
    assert fleet.run(100) == {"a": 10, "b": 10} and not fleet.plan.moves


def test_a_daemon_gets_running_cameras_only_once_it_is_steady_but_a_dead_ones_at_once():
    fleet = Simulation({f"cam{n}": 0.1 for n in range(12)}, "ab")
    fleet.run(30)
    fleet.daemons["c"] = {"steady": False}
    assert fleet.run(60) == {"a": 6, "b": 6}
    del fleet.daemons["b"]
    assert fleet.run(1) == {"a": 6, "c": 6}
    fleet.daemons["d"] = {}
    assert fleet.run(int(REST) - 1) == {"a": 6, "c": 6}
    fleet.daemons["c"] = {}
    assert fleet.run(1) == dict.fromkeys("acd", 4) and fleet.plan.moves == 10


def test_cameras_that_a_daemon_refuses_go_to_the_others_and_stay():
    fleet = Simulation({f"cam{n}": 0.1 for n in range(12)}, "abc")
    fleet.run(1)
    fleet.daemons["c"] = {"refusing": True}
    assert fleet.run(1) == fleet.run(100) == {"a": 6, "b": 6}


def test_a_new_plan_takes_cameras_where_they_run_and_one_that_runs_twice_once():
    running = {"state": "live", "cpu": 0.1}
    up = {"a": Daemon(8, dict.fromkeys("wxy", running)), "b": Daemon(8, dict.fromkeys("yz", running))}
    (plan := CameraPlan()).adopt(up, 0)
    plan.update("vwxy", up, 1)
    assert plan.daemons == {"w": "a", "x": "a", "y": "b", "v": "b"} and not plan.moves
