"""A virtual environment for each peer, made on first use. Torch comes from the benchmark's own."""

import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.peers.serving.setups import VARIABLE, Setup
from benchmarks.plans import ROOT

REQUIREMENTS = {
    "generators": ["ctranslate2==4.9.5", "gguf==0.19.0"],
    "infinity": [
        "infinity-emb[server]==0.0.78",
        "transformers==4.48.3",  # The last that its BetterTransformer takes.
        "pyarrow<21",  # Infinity holds NumPy below 2, which the newest pyarrow refuses.
        *("onnxruntime", "onnx", "datasets", "scikit-learn"),
    ],
    "litserve": ["litserve==0.2.19"],
    "mosec": ["mosec==0.9.8"],
    "onnxruntime": ["onnxruntime==1.31.1", "onnx==1.23.2"],
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2"],
}
_WITHOUT_DEPENDENCIES = {"infinity": ["sentence-transformers==3.4.1", "optimum==1.24.0"]}
"""These would bring a second torch. What else they need is listed above."""

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass(frozen=True)
class Environment:
    python: Path
    packages: Path

    @property
    def path(self) -> list[str]:
        """Its own packages come first, so Triton's NumPy hides the benchmark's."""
        sources = [ROOT / package for package in ("client", "models", "worker")]
        return [str(folder) for folder in (self.packages, OWN.packages, ROOT, *sources)]

    def variables(self, setup: Setup | None = None) -> dict[str, str]:
        usual = os.environ | _OFFLINE | {"PYTHONPATH": os.pathsep.join(self.path)}
        if setup is None:
            return usual
        return usual | {VARIABLE: msgspec.json.encode(setup).decode(), "TMPDIR": setup.folder}


OWN = Environment(Path(sys.executable), Path(sysconfig.get_path("purelib")))


def install(peer: str) -> Environment:
    folder, wanted = ROOT / ".venv-peers" / peer, REQUIREMENTS[peer]
    python, receipt = folder / "bin/python", folder / "installed.txt"
    bare = _WITHOUT_DEPENDENCIES.get(peer, [])
    if not receipt.exists() or receipt.read_text().split() != wanted + bare:
        print(f"  installing {' '.join(wanted + bare)}", file=sys.stderr)
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", str(python)]
        subprocess.run([*pip, "install", "--quiet", *wanted], check=True)
        if bare:
            subprocess.run([*pip, "install", "--quiet", "--no-deps", *bare], check=True)
        receipt.write_text("\n".join(wanted + bare))
    return Environment(python, Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})))
