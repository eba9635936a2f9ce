"""A problem that an agent finds is shown with the file and line of its subject."""


def test_a_problem_with_a_pool_is_shown_with_the_line_of_the_pool(live):
    path = live.write("bad-pool.yaml", "pools:\n  - {name: big, strategy: no-such-strategy}\n")
    assert "bad-pool.yaml:2: pool big: " in live.run("plan", path, status=2).err
