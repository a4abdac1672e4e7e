import pytest

from graphmill.files.readers import open_source


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, wanted=(), **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_source(str(path), **options) as source:
            return source.read(wanted)

    return read
