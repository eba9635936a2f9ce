"""The image `shop-base`, which has real nginx, Flask, PostgreSQL and Redis."""

from tests.support import programs

_ARCHIVE = programs.TOOLS.parent / "shop-base.tar"


def import_shop_base(host):
    """Imports the image. Each import is a new build, so other hosts must copy it from this one."""
    if not _ARCHIVE.exists():
        programs.missing("The shop's base image", "run `scripts/install-test-programs --full`")
    host.docker.api.import_image_from_file(str(_ARCHIVE), "shop-base")
