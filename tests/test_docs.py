"""The manual's tables are current, its links lead somewhere, and its examples work."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from docs.generate import PAGES, refreshed
from qonnx_tools.config.yaml_files import parse_yaml
from tests.programs import WARNINGS, machine_for
from tests.projects import command, compiled

ROOT = PAGES.parent


def blocks(page):
    return re.findall(r"(?s)```(\w+)\n(.*?)```", (PAGES / f"{page}.md").read_text("utf-8"))


def test_the_generated_tables_are_current():
    texts = {page.name: page.read_text("utf-8") for page in PAGES.glob("*.md")}
    assert [name for name, text in texts.items() if refreshed(text) != text] == [], "run: python -m docs.generate"


def test_links_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / "README.md", *PAGES.glob("*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            found = page.parent / path if path else page
            if not found.exists() or (anchor and anchor not in anchors(found)):
                broken.append((page.name, path, anchor))
    assert broken == []


@pytest.mark.cross
@pytest.mark.parametrize("page", ["commands", "config", "firmware", "float", "kernels", "passes", "python"])
def test_the_examples_of_a_page_work_in_order(tmp_path, monkeypatch, capsys, page):
    machine_for("cortex-m4")
    monkeypatch.chdir(shutil.copytree(ROOT / "models/digits", tmp_path / "digits", ignore=lambda *_: ["build"]))
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {}
    for language, block in blocks(page):
        if language == "python" and block.startswith("# "):
            (tmp_path / "digits" / block.split()[1]).write_text(block, "utf-8")
        elif language == "python":
            exec(block, names)
        elif language == "yaml":
            keys = [f"--set={key}={value}" for key, value in parse_yaml(block, page).content.items()]
            follow(capsys, "qonnx-tools", "run", "--set=self_check=false", *keys)
        elif language == "sh":
            for line in block.splitlines():
                follow(capsys, *shlex.split(line.partition(" > ")[0]))


def follow(capsys, program, *arguments):
    if program == "qonnx-tools":
        status, _, err = command(capsys, *arguments)
        assert status == 0, f"{arguments}: {err}"
    elif shutil.which(program):
        subprocess.run([program, *arguments], check=True)
    else:
        pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_the_c_examples_compile(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    for name in ("net", "wake"):
        compiled(name=name, step_cycles=10**6).save(tmp_path)
    for _, block in [*blocks("c-interface"), *(each for each in blocks("slices") if "#include" in each[1])]:
        (tmp_path / "example.c").write_text(block, "ascii")
        subprocess.run([compiler, *WARNINGS, "-fsyntax-only", "example.c"], cwd=tmp_path, check=True)
