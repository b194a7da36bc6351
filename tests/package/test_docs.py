"""The manual's Python runs and prints what it shows, and its links lead somewhere."""

import re

import pytest

from benchmarks import publish
from tests.support import run_python
from tests.support.manual import PAGES, blocks, python_blocks

GUIDES = [page for page in PAGES if page.parent.name == "guides"]


def portable(text):
    """Without the CPU's level, or a source line's column, which depends on Python and on jax."""
    text = re.sub(r"(?<=kernel: )[\w-]+ ", "", text)
    return re.sub(r" +", " ", re.sub(r"(\.py:\d+):\d+", r"\1", text))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [*filter(python_blocks, PAGES)], ids=lambda page: f"{page.parent.name}/{page.name}"
)
def test_a_pages_code_runs_as_one_script(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(python_blocks(page)), "utf-8")
    process = run_python(script, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert "Traceback" not in process.stderr
    assert portable(process.stdout) == portable("".join(blocks(page, "text output")))


def test_the_readmes_opening_lines_are_from_its_example():
    (opening,), (example,) = blocks(PAGES[0], "py"), python_blocks(PAGES[0])
    assert set(opening.splitlines()) <= set(example.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_result_files(page):
    text = page.read_text("utf-8")
    assert "<!-- results:" in text and publish.with_tables(text) == text


def test_a_table_replaces_what_stood_there():
    page = publish.with_tables("A\n<!-- results: threads -->\nstale\n<!-- end -->\nB\n")
    assert "stale" not in page and "| Threads in the pool |" in page and page.endswith("-->\nB\n")
    with pytest.raises(ValueError, match="a table named nothing"):
        publish.with_tables("<!-- results: nothing -->\n<!-- end -->\n")


def test_the_guides_are_short():
    assert 0 < sum(len(page.read_text("utf-8").split()) for page in GUIDES) < 6000
