"""A stand-in for NVIDIA's driver, as a library that a process really loads."""

import shutil
import subprocess

from tests.services import require

_SOURCE = """
#include <cstring>
extern "C" {
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned) { return STATUS; }
int cuDeviceGet(int* gpu, int) { *gpu = 0; return 0; }
int cuDeviceGetName(char* name, int size, int) { strncpy(name, "Test card", size); return 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
    *value = which == 75 ? CAPABILITY / 10 : which == 76 ? CAPABILITY % 10 : -1;
    return 0;
}
int cuGetErrorString(int, const char** words) { *words = "no device is detected"; return 0; }
}
"""


def install_driver(folder, capability=70, version=12040, status=0):
    """Gives the library's path. Its folder also has an `nvidia-smi`."""
    require(shutil.which("g++"), "g++")
    values = f"-DCAPABILITY={capability}", f"-DVERSION={version}", f"-DSTATUS={status}"
    library = folder / "libcuda.so.1"
    command = ["g++", "-shared", "-fPIC", *values, "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    (folder / "nvidia-smi").touch(0o755)
    return library
