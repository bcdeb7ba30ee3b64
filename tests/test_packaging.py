import ast
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import environment_without_interpreter

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.check_output([str(part) for part in command], text=True, **options)


def test_the_checkout_does_not_shadow_the_kernels_package_of_transformers():
    program = "import transformers as t; print(type(t.GPT2Model(t.GPT2Config(n_layer=1, n_embd=12))).__name__)"
    assert run(sys.executable, "-c", program, cwd=ROOT).strip() == "GPT2Model"


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_commands_run_when_installed_outside_the_checkout(tmp_path, source):
    copy, environment = tmp_path / "copy", tmp_path / "environment"
    copy.mkdir()
    for name in ("kernels", "transformer"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "git":
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments, cwd=copy)
        package = f"git+{copy.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", copy)  # by way of the source archive
        (package,) = (copy / "dist").glob("*.whl")

    # A new environment that borrows this one's dependencies, but not its editable install.
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(
        environment / "bin" / "python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package,
        cwd=tmp_path,
    )
    shutil.rmtree(copy)

    command, options = environment / "bin" / "tritonformer", {"cwd": tmp_path, "env": environment_without_interpreter()}
    assert (site / "tritonformer" / "kernels" / "tables" / "sm_90.json").is_file()
    assert " ok " in run(command, "check", "attention half 64", **options)
    arguments = ("--model", "distilbert/distilgpt2", "--backend", "triton", "--max-new-tokens", "2")
    assert (
        run(command, "generate", "The capital of France is", *arguments, **options)
        == "The capital of France is the capital\n"
    )


LAYERS = [
    {"reference", "storage", "kernels"},
    {"ops", "families", "writing"},
    {"nn", "accuracy"},
    {"checkpoints", "dropin"},
    {"tuning"},
    {"cli", "huggingface", "flash_attn"},
]


def test_imports_point_one_way():
    level = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for name in level:
        for path in [*(ROOT / "transformer" / name).rglob("*.py"), *(ROOT / "transformer").glob(f"{name}.py")]:
            depth = len(path.relative_to(ROOT / "transformer").parts)
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    imported = {node.module.partition(".")[0]} if node.module else {each.name for each in node.names}
                    assert all(level[other] < level[name] for other in imported), (path, imported)
