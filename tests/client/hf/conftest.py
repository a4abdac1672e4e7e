import pytest


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
