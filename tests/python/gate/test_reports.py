"""The JUnit, Markdown and HTML reports, read back by parsers that are not ours."""

import json
import os
import shlex
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from command import run
from gate_cases import write, write_wrong
from markdown_it import MarkdownIt

KINDS = ("json", "junit", "markdown", "html")
MARKUP = "<img src=x onerror=a()>&amp;]]><!--\"'|`*b*_i_ [l](u) @all"
HOSTILE = MARKUP + "\x1b[2J\x07\r\x9b\u202e\uffff\nPASS é"
VISIBLE = MARKUP + r"\x1b[2J\x07\r\x9b\u202e\uffff"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def report(folder, *words):
    flags = [word for kind in KINDS for word in (f"--{kind}", folder / kind)]
    done = run("verify", *words, *flags, cwd=folder)
    done.texts = {kind: (folder / kind).read_bytes().decode() for kind in KINDS}
    done.json = json.loads(done.texts["json"])
    done.suite = ElementTree.fromstring(done.texts["junit"]).find("testsuite")
    done.markdown = Page(MarkdownIt("commonmark").enable("table").render(done.texts["markdown"]))
    done.html = Page(done.texts["html"])
    return done


def marks(suite):
    return {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")}


def test_every_report_tells_the_same_story(tmp_path):
    write(tmp_path / "cases" / "right")
    write_wrong(tmp_path / "cases" / "last_key")
    (tmp_path / "cases" / "torn.safetensors").write_bytes(b"torn")
    done = report(tmp_path, "cases")
    assert done.returncode == 1
    assert marks(done.suite) == {"last_key": ["failure"], "right": [], "torn": ["error"]}
    counts = [done.suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["3", "1", "1", "0"]
    cause = done.json["cases"][0]["diagnosis"][0]
    for text in (done.markdown.text, done.html.text):
        for part in ("1 passed, 1 failed, 1 error", "last_key", "torn", cause):
            assert part in text
    assert "last_key" in done.texts["markdown"]


def test_the_page_has_its_pictures_loads_nothing_and_reruns_the_failure(tmp_path):
    write_wrong(tmp_path / "it's wrong")
    page = report(tmp_path, "it's wrong.safetensors", "--tier", "bound").html
    assert page.tags.count("svg") == 3
    for title in ("row by row", "Error against length", "budget's terms", "weight rounding"):
        assert title in page.text
    assert not {"src", "href"} & page.attributes
    assert "script" not in page.tags
    assert "url(" not in page.text
    rerun = page.text[page.text.rindex("lastbit verify ") :].strip()
    again = run(*shlex.split(rerun)[1:], cwd=tmp_path)
    assert (again.returncode, "[bound," in again.stdout) == (1, True)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--kernel", "./absent.so"], "absent.so"),
        (["right.safetensors", "--known-failures", "absent.toml"], "absent.toml"),
        (["right.safetensors", "--shard", "3/2"], "must be I/N"),
        (["right.safetensors", "--shard", "2/2"], "nothing is verified"),
    ],
)
def test_a_run_that_verifies_nothing_replaces_every_earlier_pass(tmp_path, words, reason):
    assert report(tmp_path, write(tmp_path / "right")).returncode == 0
    done = report(tmp_path, *words)
    assert (done.returncode, done.json["verdict"]) == (2, "error")
    assert marks(done.suite) == {"the run": ["error"]}
    assert all(reason in done.texts[kind] for kind in ("junit", "markdown", "html"))


def test_one_report_that_cannot_be_written_does_not_cost_the_others(tmp_path):
    flags = ["--json", tmp_path / "no" / "folder", "--html", tmp_path / "page"]
    assert run("verify", write(tmp_path / "right"), *flags).returncode == 2
    assert (tmp_path / "page").read_text().endswith("</html>\n")
    assert run("verify", write_wrong(tmp_path / "wrong"), *flags).returncode == 1


def test_shards_divide_case_files(tmp_path):
    for name in "abcde":
        write(tmp_path / "cases" / name)
    shards = [list(marks(report(tmp_path, "cases", "--shard", f"{i}/2").suite)) for i in (1, 2)]
    assert shards == [["a", "c", "e"], ["b", "d"]]
    assert run("verify", tmp_path / "cases", "--only", "[bc]", "--list").stdout == "b\nc\n"


def assert_stays_text(done, *parts):
    for text in (done.stdout, *done.texts.values()):
        assert all(letter.isprintable() or letter == "\n" for letter in text)
    assert not any(line.startswith("PASS") for line in done.stdout.splitlines())
    for page in (done.markdown, done.html):
        assert not {"img", "a", "em"} & set(page.tags)
    assert done.markdown.tags.count("td") == 4
    assert done.markdown.text.count(VISIBLE) >= 2  # In the table, and in full.
    for text in (done.stdout, done.markdown.text, done.html.text, done.suite[1][0].text):
        assert all(part in text for part in parts)


def test_a_cases_name_stays_text(tmp_path):
    name = HOSTILE + os.fsdecode(b"\xff\xc0\xaf\xed\xa0\x80")
    write_wrong(tmp_path / "cases" / name)
    done = report(tmp_path, "cases")
    shown = VISIBLE + "\\nPASS é\\xff\\xc0\\xaf\\xed\\xa0\\x80"
    assert_stays_text(done, shown)
    assert done.suite[1].get("name") == shown
    assert done.json["cases"][0]["name"].startswith(HOSTILE)
    assert shown in run("diff", "cases", "cases", cwd=tmp_path).stdout


def test_a_kernels_message_stays_text(tmp_path):
    pytest.importorskip("torch")
    message = HOSTILE + "\n\n</pre></details>\n```\n# heading"
    (tmp_path / "rude.py").write_text(
        "def attention(q, kv_cache, block_table, seq_lens, sm_scale):\n"
        f"    print({message!a}, 'é' * 99999, flush=True)\n"
        f"    raise OSError({message!a})\n"
    )
    flags = ["--kernel", "rude.py:attention", "--device", "cpu", "--python", sys.executable]
    done = report(tmp_path, write(tmp_path / "case"), *flags)
    assert done.returncode == 1
    assert_stays_text(done, VISIBLE, "</pre></details>")
    assert "h1" not in done.markdown.tags
    assert "\x1b" not in done.stderr
    assert "é" * 99999 in done.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_named_dash_has_standard_output_to_itself(kind, tmp_path):
    case = write_wrong(tmp_path / "wrong.safetensors")
    done = run("verify", case, f"--{kind}", "-", cwd=tmp_path)
    assert done.returncode == 1
    assert "\nFAIL wrong" in done.stderr
    assert done.stdout.startswith({"json": "{", "markdown": "#"}.get(kind, "<"))
    assert list(tmp_path.iterdir()) == [case]


def test_two_reports_cannot_share_standard_output(tmp_path):
    done = run("verify", write(tmp_path / "right.safetensors"), "--json", "-", "--junit", "-")
    assert (done.returncode, done.stdout) == (2, "")
    assert "standard output already" in done.stderr
