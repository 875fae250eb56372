import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import command, run_all
from running import CHECKOUT
from stagewise.cli.projects import write_project

GUIDES = [path for path in sorted(CHECKOUT.glob("docs/guides/*.md")) if path.stem != "slurm"]  # tests/cluster has that
PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md"), *CHECKOUT.glob("[ce]*/**/README.md")]
SAID_OF_ANY_GPT2 = "`loss_type=None` was set in the config"  # by transformers


def run_jobs_here(words):
    """What `snakemake` would run, in this process."""
    file = words[words.index("--configfile") + 1] if "--configfile" in words else "config/config.yaml"
    text = Path(file).read_text()
    run_all(text + "debug: true\n" if "debug=true" in words else text)
    if "\nremote:" in text:
        command("push", "--configfile", file)


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guides_files_and_commands_work_in_a_new_project(guide, project, monkeypatch, caplog):
    if guide.stem == "hydra":
        left_out = shutil.ignore_patterns("config", "results", "outputs", ".snakemake")
        shutil.copytree(CHECKOUT / "examples/hydra", project, ignore=left_out, dirs_exist_ok=True)
    else:
        write_project(project)
    monkeypatch.syspath_prepend(project)
    for language, text in re.findall(r"```(\w+)\n(.*?)```", guide.read_text(), re.DOTALL):
        if named := re.match(r"# (\S+\.(py|yaml))\n", text):
            Path(named[1]).write_text(text)
        elif language == "sh":
            for program, *words in map(shlex.split, text.splitlines()):
                if program == "snakemake":
                    run_jobs_here(words)
                elif program == "stagewise":
                    command(*words)
                else:
                    subprocess.run([sys.executable, *words], check=True)
    assert list(Path("results").glob("*/**/validation.json"))
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [message for message in warnings if not message.startswith(SAID_OF_ANY_GPT2)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(CHECKOUT)}: {link}")
    assert broken == []
