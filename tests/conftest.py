from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.zookeeper", "tests.support.containers", "tests.support.image"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
