import pytest
from programs import check, check_passes, draw_program, trimmed


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_trains_to_numpys_answer_on_a_random_plan(seed):
    check(draw_program(seed))


@pytest.mark.parametrize("seed", range(30, 130))
def test_a_random_program_keeps_its_value_and_gradient_when_duplicated(seed):
    check_passes(trimmed(draw_program(seed)))
