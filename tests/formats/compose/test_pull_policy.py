import pytest


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("init: true", "missing"),
        ("pull_policy: if_not_present", "missing"),
        ("pull_policy: build\nbuild: .", "missing"),
        ("pull_policy: never", "never"),
        ("pull_policy: always", "always"),
        ("pull_policy: daily", "always"),
        ("pull_policy: weekly", "always"),
        ("pull_policy: every_1d12h", "always"),
        ("pull_policy: refresh\npull_refresh_after: 12h", "always"),
    ],
)
def test_a_pull_policy_is_honoured(shop, keys, expected):
    assert shop.web(keys).task.pull_policy == expected
    assert shop.warning == ""


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ("pull_policy: build", "needs `build`"),
        ("pull_policy: every_so_often", "always"),
        ("pull_refresh_after: 12h", "needs `pull_policy: refresh`"),
        ("pull_refresh_after: soon\npull_policy: refresh", "write it like 12h"),
    ],
)
def test_an_unsupported_pull_policy_is_refused_with_the_fix(shop, keys, fix):
    shop.write_web(keys)
    refusal = shop.refusal()
    assert "compose.yaml:4" in refusal
    assert fix in refusal
