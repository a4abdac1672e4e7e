import pytest

from graphmill_scheduler.policy.silence import Silence


def first_expiry(mark_at, seconds=range(100, 200), failed_at=0.0):
    silence = Silence(10)
    looks = ((now, silence.look({"w": mark_at(now)}, now, min(now, failed_at))) for now in seconds)
    return next((now for now, silent in looks if silent), None)


@pytest.mark.parametrize("jump", [60, -3600])
def test_a_jump_of_the_wall_clock_neither_ends_a_lease_nor_prolongs_it(jump):
    def beating(now):
        return now // 2 * 2 + (jump if now > 120 else 0)

    assert first_expiry(beating) is None
    assert first_expiry(lambda now: beating(min(now, 130))) == 140


def test_silence_does_not_count_while_the_scheduler_could_not_have_heard():
    assert first_expiry(lambda now: 0.0) == 110
    assert first_expiry(lambda now: 0.0, [*range(100, 105), *range(150, 200)]) == 160
    assert first_expiry(lambda now: 0.0, failed_at=107.0) == 117
