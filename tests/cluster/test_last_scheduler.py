import pytest

from tests.support.waiting import until


@pytest.mark.full
def test_check_fails_for_the_host_of_the_only_scheduler_until_there_is_another(cluster, service):
    cluster.start("a")
    cluster.start("b", role="worker")
    cluster.deploy(service("web", instances=2, strategy="prefer-separate"))
    [failure] = cluster.client.check()["failures"]
    assert (failure["lose"], failure["blocked_by"]) == ("a", ["scheduler"])
    cluster.start("c")
    until(lambda: cluster.client.check()["redundant"])
