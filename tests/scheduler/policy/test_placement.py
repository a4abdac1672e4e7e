from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from graphmill_scheduler.policy.demands import (
    SLOTS,
    Demand,
    Hardware,
    Share,
    Snapshot,
    WorkerLoad,
)
from graphmill_scheduler.policy.placement import place
from tests.mutations import seeded

CPU, GPU = Hardware("cpu", "x86_64", 10**10), Hardware("cuda", "sm_90", 10**11)
EQUAL = {"a": Share(0, 1), "b": Share(0, 1)}


def placed(demands, loads, shares=EQUAL, residents=None):
    found = place(Snapshot(demands, loads, shares, residents or {}))
    return [(assignment.demand.session, assignment.worker) for assignment in found]


def test_a_worker_that_holds_the_session_is_preferred():
    loads = [WorkerLoad("cold", CPU), WorkerLoad("warm", CPU)]
    assert placed([Demand(1, "a")], loads, residents={1: ["warm"]}) == [(1, "warm")]


def test_a_dedicated_worker_serves_its_tenant_alone_and_a_confined_tenant_has_no_other():
    shared, own = WorkerLoad("shared", CPU), WorkerLoad("own", Hardware("cpu", "x86_64", 1, "a"))

    def workers(tenant, confined):
        demand = Demand(1, tenant, tasks=9, near="shared" if confined else "own", confined=confined)
        return {w for _, w in placed([demand], [shared, own], residents={1: ["shared", "own"]})}

    assert workers("a", confined=False) == {"shared", "own"}
    assert workers("a", confined=True) == {"own"}
    assert workers("b", confined=False) == {"shared"}
    assert workers("b", confined=True) == set()


def test_a_second_slot_is_filled_only_if_no_other_worker_could_start_sooner():
    loads = [WorkerLoad("warm", CPU, 1, free_in=2.0), WorkerLoad("idle", CPU)]
    small, large = Demand(1, "a"), Demand(1, "a", memory=5 * 10**9)
    assert placed([small], loads, residents={1: ["warm"]}) == [(1, "idle")]
    assert placed([large], loads, residents={1: ["warm"]}) == [(1, "warm")]


def test_nothing_is_put_behind_a_long_task_while_another_worker_gets_through_its_own():
    loads = [WorkerLoad("stuck", CPU, 1, free_in=60.0), WorkerLoad("quick", CPU, 2, free_in=0.1)]
    assert placed([Demand(1, "a", tasks=1000)], loads) == []
    assert placed([Demand(1, "a")], loads[:1]) == [(1, "stuck")]


def test_a_session_spreads_only_when_its_backlog_outweighs_the_loading():
    loads = [WorkerLoad("warm", CPU, 2, free_in=1.0), WorkerLoad("cold", CPU)]

    def spreads(tasks):
        demand = Demand(1, "a", tasks=tasks, memory=5 * 10**9)
        return bool(placed([demand], loads, residents={1: ["warm"]}))

    assert [spreads(2), spreads(50)] == [False, True]


def test_tenants_go_by_device_time_and_their_sessions_by_priority_then_in_turn():
    demands = [
        Demand(1, "a", 9),
        Demand(2, "b", 0, served=5),
        Demand(3, "b", 0, served=4),
        Demand(4, "b", 1),
    ]
    loads = [WorkerLoad("x", CPU), WorkerLoad("y", CPU)]
    order = placed(demands, loads, {"a": Share(2.5, 1), "b": Share(0, 1)})
    assert [session for session, _ in order] == [4, 3, 2, 1]


def test_a_suspect_keeps_a_busy_worker_from_being_refilled():
    demands = [Demand(1, "a", 1, alone=True), Demand(2, "a")]
    assert placed(demands, [WorkerLoad("x", CPU, 1)]) == []
    assert placed(demands, [WorkerLoad("x", CPU)]) == [(1, "x")]


@seeded(300)
@given(st.data())
def test_no_assignment_breaks_a_constraint_and_no_idle_fleet_leaves_work_waiting(data):
    names, seconds = list("uvwxyz"), st.floats(0, 100)
    loads = [
        data.draw(
            st.builds(
                WorkerLoad, st.just(name), st.sampled_from([CPU, GPU]), st.integers(0, 3), seconds
            )
        )
        for name in names
    ]
    demands = [
        Demand(
            session,
            data.draw(st.sampled_from("ab")),
            tasks=data.draw(st.integers(1, 4)),
            seconds=data.draw(seconds),
            device=data.draw(st.sampled_from(["any", "cuda", "x86_64", "sm_80"])),
            memory=data.draw(st.sampled_from([0, 5 * 10**10])),
            near=data.draw(st.sampled_from([None, *names])),
            alone=data.draw(st.booleans()),
        )
        for session in range(data.draw(st.integers(1, 5)))
    ]
    residents = {d.session: data.draw(st.sets(st.sampled_from(names))) for d in demands}
    assignments = placed(demands, loads, residents=residents)

    by_name, taken = {load.worker: load for load in loads}, Counter(w for _, w in assignments)
    for session, worker in assignments:
        load, demand = by_name[worker], demands[session]
        assert load.hardware.fits(demand)
        assert load.tasks + taken[worker] <= SLOTS
        assert not demand.alone or (load.tasks, taken[worker]) == (0, 1)
    for session, count in Counter(session for session, _ in assignments).items():
        assert count <= demands[session].tasks

    idle = [WorkerLoad(load.worker, load.hardware) for load in loads]
    fitting = any(load.hardware.fits(demand) for load in idle for demand in demands)
    assert bool(placed(demands, idle, residents=residents)) == fitting


@seeded(300)
@given(st.data())
def test_a_cap_is_never_passed_and_never_leaves_an_idle_tenant_waiting(data):
    names, own = list("uvwxyz"), Hardware("cpu", "x86_64", 10**10, "a")
    kinds = st.sampled_from([CPU, GPU, own])
    loads = [data.draw(st.builds(WorkerLoad, st.just(n), kinds, st.integers(0, 2))) for n in names]
    shared = {load.worker for load in loads if load.hardware is not own}
    held = {w.worker for w in loads if w.tasks and w.worker in shared and data.draw(st.booleans())}
    demands = [
        Demand(
            session,
            "a",
            tasks=data.draw(st.integers(1, 6)),
            device=data.draw(st.sampled_from(["any", "cuda", "sm_80"])),
            memory=data.draw(st.sampled_from([0, 6 * 10**9])),
            home=data.draw(st.sampled_from([None, None, "gone", *names])),
            near=data.draw(st.sampled_from([None, *names])),
            alone=data.draw(st.booleans()),
        )
        for session in range(data.draw(st.integers(1, 5)))
    ]
    shares = {"a": Share(0, 1, max_devices=(most := data.draw(st.integers(1, 3))))}
    used = {a.worker for a in place(Snapshot(demands, loads, shares, {}, {"a": held}))} & shared
    assert len(used) <= most
    assert used <= held or len(used | held) <= most

    idle = [WorkerLoad(load.worker, load.hardware) for load in loads]
    assert bool(placed(demands, idle, shares)) == bool(placed(demands, idle))
