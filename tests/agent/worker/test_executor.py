from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from serviced_sched.agent.worker.executor import CopyExecutor
from serviced_sched.runtime.interface import CopyRef


def test_a_pull_that_got_no_thread_does_not_lock_its_image():
    executor = Mock(**{"submit.side_effect": [RuntimeError("can't start new thread"), Future()]})
    operations = CopyExecutor(executor, lambda: None)
    first, second = CopyRef("shop.web", 0, 1), CopyRef("shop.web", 1, 2)
    with pytest.raises(RuntimeError):
        operations.begin(first, "prepare", lambda: None, lock="nginx")
    assert operations.begin(first, "prepare", lambda: None, lock="nginx")
    assert not operations.begin(second, "prepare", lambda: None, lock="nginx")
