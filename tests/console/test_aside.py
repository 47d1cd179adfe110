import os

import pytest

from dicom_node.console.aside import aside
from dicom_node.errors import UserError


def test_a_job_that_takes_its_process_down_fails_alone():
    assert aside(os.getpid) != os.getpid()
    with pytest.raises(UserError, match="may be damaged"):
        aside(os._exit, 1)
    assert aside(sum, [1, 2]) == 3
