from tests.support.stage import TOKEN
from tests.support.waiting import until


def scrape(stage):
    return stage.http.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text


def test_scrapes_alone_keep_the_redundancy_metrics_up_to_date(no_cpu_budget, stage):
    until(lambda: 'serviced_sched_redundant{by="host"} 1.0' in scrape(stage))
    stage.client.command("hold", "web")
    until(lambda: 'serviced_sched_unrepaired_losses{verdict="blocked"} 4.0' in scrape(stage))
