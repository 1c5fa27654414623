import doctest
import re
import shutil
from html import unescape

import pytest
import transcripts
from support import EXAMPLES, ROOT

from bf16cli.cli.app import build
from bf16cli.report.ids import Id

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="the examples are for bash")
HINT = "run: python tests/transcripts.py"
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in transcripts.PAGES)


@pytest.mark.parametrize("page", transcripts.PAGES, ids=lambda page: page.name)
def test_examples_show_the_real_output(page):
    assert page.read_text(encoding="utf-8") == transcripts.refreshed(page), HINT


@pytest.mark.parametrize("page", transcripts.PAGES, ids=lambda page: page.name)
def test_traces_show_the_real_output(page, torch):
    texts = page.read_text(encoding="utf-8"), transcripts.refreshed(page, transcripts.TRACES)
    # The number of elements that fail in `match` varies with PyTorch's version.
    varying = r"\d+\.\d+%?|\d+%|[\d,]+(?= of [\d,]+ are further off)"
    shown, real = (re.sub(varying, "#", text).split() for text in texts)
    assert shown == real


def test_the_picture_shows_the_real_output():
    def words(drawing):
        return unescape(" ".join(re.findall(r">([^<]+)</text>", drawing))).split()

    assert words(transcripts.PICTURE.read_text(encoding="utf-8")) == words(transcripts.picture()), (
        HINT
    )


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", transcripts.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


def test_every_option_is_in_the_manual():
    flags = {
        flag
        for command in build().commands.values()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("--")
    }
    assert [flag for flag in sorted(flags) if flag not in MANUAL] == []


def test_every_finding_and_cause_is_in_the_manual():
    assert [each for each in Id if f"`{each}`" not in MANUAL] == []


@pytest.mark.parametrize("page", transcripts.PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    text = page.read_text(encoding="utf-8")
    sessions = "".join(re.findall(r"```pycon\n(.*?)```", text, re.S))
    test = doctest.DocTestParser().get_doctest(sessions, {}, page.name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
    for script in re.findall(r"```python\n(import .*?)```", text, re.S):
        pytest.importorskip("torch").manual_seed(0)
        exec(script, {})


def test_the_files_that_the_guide_names_exist():
    guide = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    named = re.findall(r"`([a-z_/]+(?:\.py|/))`", guide)
    folders = (ROOT / name for name in ("bf16cli", "tests", "benchmarks"))
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    assert named
    assert [name for name in named if not any(path.match(name) for path in paths)] == []
