import pytest

from tests.release.releases import RELEASES, ROOT, Code, unpack


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def today():
    return Code(ROOT)
