"""What Docker takes as the name of an image."""

import re

_LONGEST_NAME = 255
_LONGEST = 1024  # with its registry, tag and digest

_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_REGISTRY = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?"
_STEP = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_DIGEST = r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}"
_REFERENCE = re.compile(
    rf"(?:{_REGISTRY}/)?(?P<name>{_STEP}(?:/{_STEP})*)(?::{_TAG})?(?:@(?:{_DIGEST}))?"
)


def image_fault(image: str) -> str:
    """Words that follow the image, with the fix; empty if it is sound, or there is none."""
    if not image or _is_reference(image):
        return ""
    if _is_reference(image.lower()):
        fix = "write it in lower case, except for its tag"
    elif "://" in image:
        fix = "leave out the scheme, as in registry.example.com/shop/web:3"
    elif "@" in image and _is_reference(image.partition("@")[0]):
        fix = "write its digest as @sha256: and all 64 digits"
    else:
        fix = "write it like nginx:1.27 or registry.example.com:5000/shop/web:3"
    return f"is not an image; {fix}"


def _is_reference(text: str) -> bool:
    match = _REFERENCE.fullmatch(text) if len(text) <= _LONGEST else None
    return match is not None and len(match["name"]) <= _LONGEST_NAME
