import pytest


@pytest.mark.parametrize("written", ["{b: 2, a: '1', c: 0}", "[b=2, a=1, c=0]"])
def test_a_service_takes_a_map_or_pairs_and_drops_zeros(service, written):
    found = service(f"image: web, resources: {written}").resources
    assert list(found.items()) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        *(
            (f"{{licences: {amount}}}", "is not an amount; give a whole number from 0 to")
            for amount in ("-1", "0.5", "1G", "many", "true", ".inf", 10**12 + 1, "9" * 5000)
        ),
        ("{licences: }", "resources.licences: "),
        ("{licences: [1]}", "resources.licences: "),
        ("{two words: 1}", "is not a valid name"),
        ("{memory: 1}", "memory is not a named resource"),
        ("{limits: {memory: 1G}}", "`cpu`, `memory` and `limits` go beside it"),
        ("4", "must be a map of names and amounts"),
        ("[licences]", "has no value"),
        (str({f"r{n}": 1 for n in range(33)}), "33 named resources are too many"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_resource_is_refused_at_its_line(problems, written, message):
    (problem,) = problems(f"services:\n  - name: web\n    image: web\n    resources: {written}")
    assert problem.startswith("shop.yaml:4: services[0].resources")
    assert message in problem
    assert len(problem) < 300
