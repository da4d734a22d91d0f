"""The command line's entry points and refusals."""

import subprocess
import sys

import pytest

from tileops.cli import main


def test_info_gives_reasons_and_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "tileops", "info"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = {line.split()[0]: " ".join(line.split()) for line in done.stdout.splitlines() if line}
    assert rows["reference"] == "reference yes any PyTorch device"
    assert rows["ascend"].startswith("ascend (npu) no torch_npu is not installed")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"tilelang", "transformers", "pytest"}


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [("demo", "transformers", "hf"), ("conformance", "pytest", "conformance")],
)
def test_a_missing_extra_is_named(monkeypatch, capsys, command, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert main([command]) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["bench", "--backend", "cdua"], "unknown backend 'cdua'"),
        (["bench", "--workload", "nothing"], "no workload's name contains 'nothing'"),
        (["conformance", "--backend", "npu"], "torch_npu is not installed"),
        (["demo", "--layers", "2"], "need --random"),
        (["demo", "Hello", "--random", "llama-3-8b"], "no PROMPT"),
        (["demo", ""], "PROMPT is empty"),
    ],
)
def test_refusals_are_messages(capsys, argv, message):
    assert main(argv) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["bench", "--op", "gem"], "unknown op 'gem'"),
        (["bench", "--json", "no/such/folder.json"], "a folder that exists"),
        (["demo", "--new-tokens", "0"], "above 0"),
    ],
)
def test_bad_options_are_named(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err
