"""The documentation's links resolve, and its reference is complete."""

import re
from pathlib import Path

import pytest
import typer

import toxprune_surgery
from toxprune_surgery.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")


def read_without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_link_valid(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in get_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_without_code_blocks(page))
    assert [link for link in links if not is_link_valid(page, link)] == []


def test_reference_lists_every_option_and_export():
    root_command = typer.main.get_command(app)
    shared_section = REFERENCE.partition("\n## prune\n")[0] + "--help"
    for command_name in root_command.list_commands(None):
        section = REFERENCE.partition(f"\n## {command_name}\n")[2].partition("\n## ")[0]
        flags = {
            flag
            for parameter in root_command.get_command(None, command_name).params
            for flag in parameter.opts
            if "--" in flag
        }
        assert section and flags <= set(re.findall(r"--[\w-]+", shared_section + section)), command_name
    assert [name for name in toxprune_surgery.__all__ if f"`{name}`" not in REFERENCE] == []
