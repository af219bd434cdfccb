import damaged_files
import pytest


@pytest.mark.parametrize("kind", damaged_files.KINDS)
def test_a_damaged_file_is_valid_or_refused(kind, tmp_path):
    counts, failures, _ = damaged_files.sweep(kind, range(150), tmp_path)
    assert failures == {} and counts["refused"] > 50
