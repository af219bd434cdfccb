import pytest
from programs import check, draw_program


@pytest.mark.parametrize("seed", range(80))
def test_a_random_program_gives_numpys_answer_on_a_random_plan(seed):
    check(draw_program(seed))
