import json

import pytest

from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.errors import BadInput

DIGEST = f"sha256:{'0f' * 32}"


def document_with_image(image):
    return {"services": [{"name": "web", "image": image}]}


@pytest.mark.parametrize(
    "image",
    [
        "a",
        "a_b/c__d.e---f:V_1.2-rc",
        "localhost:5000/web",
        "10.0.0.5:5000/shop/web:3",
        "[fd00::1]:5000/a:b",
        "123.dkr.ecr.eu-west-1.amazonaws.com/a/b/c:latest",
        f"nginx@{DIGEST}",
        f"Host.example:1/a/b:1@{DIGEST}",
        DIGEST,
        "0f0f0f0f0f0f",
    ],
)
def test_every_form_of_image_reference_is_accepted(image):
    assert parse_definitions(document_with_image(image)).services[0].task.image == image


@pytest.mark.parametrize(
    ("image", "fix"),
    [
        *(
            (image, "like nginx:1.27")
            for image in ("x/../y", "./a", "/a", "a/", "a//b", "-a", "a?b", "a:", "a:1:2", "é")
        ),
        ("a" * 256, "like nginx:1.27"),
        ("a:" + "1" * 129, "like nginx:1.27"),
        ("shop/Web:1", "lower case"),
        ("https://example.com/web", "leave out the scheme"),
        ("nginx@sha256:0f0f", "all 64 digits"),
    ],
)
def test_an_invalid_image_is_refused_with_the_fix(image, fix):
    with pytest.raises(BadInput, match=rf"services\[0\]\.image: .* is not an image; .*{fix}"):
        parse_definitions(document_with_image(image))


def test_an_invalid_image_is_refused_in_a_serviced_definition(problems):
    (problem,) = problems(json.dumps({"Name": "a", "Command": "b", "ImageID": "x/../y"}), "a.json")
    assert "ImageID: 'x/../y' is not an image" in problem


def test_a_snapshot_with_an_invalid_image_still_opens(write):
    snapshot, _, _ = load_snapshot(write(json.dumps(document_with_image("x/../y") | {"hosts": []})))
    assert snapshot.services["default.web"].task.image == "x/../y"
