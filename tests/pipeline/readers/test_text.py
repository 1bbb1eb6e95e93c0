import pytest

from graphkiln.pipeline.readers.text import decode_text

WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *WIDE])
@pytest.mark.parametrize("text", ["a;b", "~{ }~ +AGE-", "# " + "卷积" * 99 + "\nALL:off"])
def test_every_form_of_unicode_reads_as_it_was_written(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["gbk", "shift-jis"])
def test_a_comment_in_a_legacy_encoding_spoils_no_other_line(encoding):
    assert decode_text("# 中文\nALL:off".encode(encoding)).endswith("\nALL:off")
