from tests.support.stage import TOKEN
from tests.support.waiting import until


def scraped(stage):
    return stage.http.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text


def test_scrapes_alone_keep_the_verdict_up_to_date(unrationed, stage):
    until(lambda: 'serviced_sched_redundant{by="host"} 1.0' in scraped(stage))
    stage.client.command("hold", "web")
    until(lambda: 'serviced_sched_unrepaired_losses{verdict="blocked"} 4.0' in scraped(stage))
