import pytest

from tests.differential.jobs import printed_and_real


@pytest.mark.parametrize("seed", range(8))
def test_a_default_run_is_good_and_prints_what_its_c_gives_on_fresh_data(seed, tmp_path):
    printed, real = printed_and_real(seed, tmp_path, passes="auto")
    assert real > 30
    assert printed == pytest.approx(real, abs=3)


@pytest.mark.parametrize("seed", range(8, 16))
def test_plain_int8_prints_it_too_however_poor_it_is(seed, tmp_path):
    printed, real = printed_and_real(seed, tmp_path, passes="int8", min_sqnr=-100)
    assert printed == pytest.approx(real, abs=3)
