"""Whole networks, through the scripts that users run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell.tools.main import main

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("network", ["resnet18", "resnet50", "mobilenet_v2", "unet", "conv3d"])
def test_a_network_agrees_with_onnxruntime(network, tmp_path, capsys):
    path = str(tmp_path / "network.onnx")
    subprocess.run([sys.executable, EXAMPLES / "networks.py", network, path], check=True)
    assert main(["run", path, "--check"]) == 0
    assert "check passed against ONNX Runtime" in capsys.readouterr().out


def test_trained_resnet18_sees_a_cat():
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, EXAMPLES / "classify_photo.py"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if "cannot get the photograph or the weights" in result.stderr:
        pytest.skip("huggingface.co cannot be reached")
    assert result.returncode == 0, result.stderr
    assert " cat" in result.stdout.splitlines()[0]
