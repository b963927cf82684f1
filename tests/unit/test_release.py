"""The version, wherever it stands, and what the Makefile promises a newcomer."""

import re
import subprocess
import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def commands_of(target):
    command = ["make", "--dry-run", "--always-make", target]
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()


def test_the_chart_and_every_image_have_the_packages_version():
    chart = yaml.safe_load((ROOT / "helm/Chart.yaml").read_text())
    files = [*ROOT.glob("examples/**/*.yaml"), *ROOT.glob("tests/k8s/*.yaml")]
    text = "".join(path.read_text() for path in [*files, ROOT / "docs/kubernetes.md"])

    tags = set(re.findall(r"\borch(?:-example)?:(\d[\d.]+\d)", text))

    assert tags == {chart["version"], chart["appVersion"]} == {PROJECT["version"]}


def test_a_py_spy_that_cannot_read_python_3_14_is_not_allowed():
    [spy] = (one for one in map(Requirement, PROJECT["dependencies"]) if one.name == "py-spy")

    assert "0.4.1" not in spy.specifier


def test_the_demo_shows_its_install_and_other_targets_do_not():
    for target, is_quiet in (("demo", False), ("lint", True)):
        [install] = (line for line in commands_of(target) if "--editable" in line)
        assert ("-qq" in install) == is_quiet


def test_make_test_fetches_helm():
    assert any("conda-tool helm" in line for line in commands_of("test"))
