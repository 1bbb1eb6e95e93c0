"""The manual's tables and links, and the checker of its examples. `make docs-check` runs those."""

import pytest

from scripts.check_docs import CHECKOUT, Page, broken_links, run_examples, unchecked_blocks
from scripts.write_tables import with_tables

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


@pytest.fixture
def page_of(tmp_path):
    def write(text):
        (tmp_path / "page.md").write_text(text.replace("~~~", "```"))
        return Page(tmp_path / "page.md")

    return write


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_page_is_current_and_leaves_nothing_unchecked(path):
    text = path.read_text("utf-8")
    assert text == with_tables(text), "Run: make docs"
    assert [*broken_links(Page(path)), *unchecked_blocks(Page(path))] == []


def test_the_readme_links_to_every_page():
    linked = {CHECKOUT / link for link in Page(PAGES[0]).links()}
    assert set(PAGES[1:]) <= linked


def test_a_link_must_lead_to_a_file_and_a_heading(page_of):
    page = page_of("# A `b`.c\n[1](#a-bc) [2](page.md#a-bc) [3](#other)\n\n|x|\n|-|\n|![4](a.png)|")
    assert [fault.partition("the link ")[2] for fault in broken_links(page)] == [
        "#other leads to no heading.",
        "a.png leads to no file.",
    ]


@pytest.mark.parametrize(
    "block",
    [
        "~~~\nls\n~~~",
        "    ls",
        "~~~bash\nls\n~~~",
        "~~~sh skip\nls\n~~~",
        "~~~text\ngraphkiln doctor\n~~~",
        "~~~yaml\nmodels: []\n~~~",
        "~~~yaml\n# unused.yaml\nmodels: []\n~~~",
    ],
)
def test_no_example_is_skipped_silently(page_of, block):
    assert len(list(unchecked_blocks(page_of(block)))) == 1


@pytest.mark.parametrize(
    ("last", "faults"),
    [("sh\ngrep $WORD a.yaml", 0), ("sh\nfalse", 1), ("sh\nexit 0", 1), ("python\n1 / 0", 1)],
)
def test_a_page_fails_unless_its_examples_run_to_the_end(page_of, tmp_path, last, faults):
    start = "~~~yaml\n# a.yaml\nkiln\n~~~\n~~~sh\nWORD=kiln\nsleep 600 &\n~~~\n"
    found = run_examples(page_of(f"{start}~~~{last}\n~~~"), tmp_path)
    assert len(found) == faults
    assert all("page.md:9: the example stopped" in fault for fault in found)
