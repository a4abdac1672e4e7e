import pytest

from tests.generators import save_generator


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("llama"))
