from graphmill_scheduler.policy.batching import (
    MAX_OUTPUT_BYTES,
    MIXED_JOBS,
    BatchCost,
    Waiting,
    batch,
    steps,
)


def waiting(
    number, revision=1, priority=0, rows=1, length=0, bucket=0, barrier=False, suspect=False
):
    return Waiting(number, revision, "run", priority, rows, length, bucket, 1, barrier, suspect)


def numbers(jobs):
    return [job.id for job in jobs]


def test_a_graph_never_timed_gets_one_batch_of_its_own_jobs():
    window = [waiting(0), waiting(1, revision=2), waiting(2, bucket=7), *map(waiting, range(3, 20))]
    assert numbers(batch(window, BatchCost(max_rows=4))) == [0, 3, 4, 5]


def test_a_slow_graphs_batch_shrinks_and_a_quick_ones_task_holds_many():
    window = list(map(waiting, range(500)))
    sizes = [len(batch(window, BatchCost(32, cost))) for cost in (5.0, 0.24, 0.01, 1e-5)]
    assert sizes == [1, 4, 32, 500]


def test_the_oldest_job_goes_with_those_nearest_to_its_length():
    lengths = [50, 8, 51, 200, 48, 9, 49, 30]
    window = [waiting(at, length=length) for at, length in enumerate(lengths)]
    assert sorted(numbers(batch(window, BatchCost(8, 0.05)))) == [0, 2, 4, 6, 7]


def test_less_urgent_jobs_join_an_urgent_one_only_while_that_costs_it_little():
    window = [waiting(0, priority=9), *map(waiting, range(1, 9))]
    assert [len(batch(window, BatchCost(32, cost))) for cost in (0.1, 0.001)] == [1, 9]


def test_a_suspect_goes_alone_and_joins_nobody():
    window = [waiting(0), waiting(1, suspect=True), waiting(2)]
    assert numbers(batch(window, BatchCost(8))) == [0, 2]
    assert numbers(batch(window[1:], BatchCost(8))) == [1]


def test_steps_stop_at_the_first_job_of_another_sort():
    window = [
        waiting(0, barrier=True),
        waiting(1, barrier=True),
        waiting(2, 2),
        waiting(3, barrier=True),
    ]
    assert numbers(steps(window, BatchCost(per_byte=0.01))) == [0, 1]


def test_a_backlog_adds_only_a_few_jobs_to_an_urgent_task():
    window = [waiting(0, priority=9), *map(waiting, range(1, 900))]
    assert len(batch(window, BatchCost(256, 1e-6))) == MIXED_JOBS


def test_batches_are_cut_from_the_sorted_lengths_so_that_no_stragglers_are_left():
    window = [
        waiting(at, length=length) for at, length in enumerate([102, 100, 101, 103, 104, 105])
    ]
    first = batch(window, BatchCost(3, 0.05))
    second = batch([job for job in window if job not in first], BatchCost(3, 0.05))
    assert (sorted(numbers(first)), sorted(numbers(second))) == ([0, 1, 2], [3, 4, 5])


def test_a_task_takes_only_as_many_jobs_as_it_can_soon_upload_the_outputs_of():
    readers = list(map(waiting, range(500)))
    writers = [waiting(at, barrier=True) for at in range(500)]
    for growth, count in ((MAX_OUTPUT_BYTES / 10, 10), (2 * MAX_OUTPUT_BYTES, 1), (0, 500)):
        cost = BatchCost(512, 1e-6, growth)
        assert (len(batch(readers, cost)), len(steps(writers, cost))) == (count, count)
