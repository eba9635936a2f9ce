from benchmarks import job_queue as benchmark
from serviced_sched.model.cluster import Settings


def simulate_both_orders(mix):
    return [benchmark.simulate(mix, 0, Settings(predictive_queue=on)) for on in (False, True)]


def test_predictive_order_saves_30_percent_on_runs_of_jobs_for_one_service():
    arrival, predictive = simulate_both_orders(benchmark.service_runs)
    assert predictive.total <= 0.7 * arrival.total
    assert predictive.worst_wait < arrival.worst_wait


def test_predictive_order_changes_nothing_where_no_jobs_collide():
    arrival, predictive = simulate_both_orders(benchmark.unrelated)
    assert predictive == arrival
