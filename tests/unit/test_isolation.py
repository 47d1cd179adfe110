import os

import pytest

from dicom_node.errors import UserError
from dicom_node.isolation import in_subprocess


def test_a_job_that_takes_its_process_down_fails_alone():
    assert in_subprocess(os.getpid) != os.getpid()
    with pytest.raises(UserError, match="may be damaged"):
        in_subprocess(os._exit, 1)
    assert in_subprocess(sum, [1, 2]) == 3
