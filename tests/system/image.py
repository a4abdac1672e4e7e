"""What the Dockerfile adds to a container, for the tests that stand in for an engine."""

import json
import re
from pathlib import Path

_DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text()

ENTRYPOINT = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", _DOCKERFILE)[1])
VARIABLES = dict(re.findall(r"(?m)^ENV (\w+)=(.*)", _DOCKERFILE))
USER = int(re.findall(r"(?m)^USER (.*)", _DOCKERFILE)[-1])


def mounted(path, mounts):
    """Where a container's path is on this box. One in no volume is a path that cannot be made."""
    for target, folder in mounts.items():
        if Path(path).is_relative_to(target):
            return str(folder / Path(path).relative_to(target))
    return f"/dev/null/in-no-volume{path}"
