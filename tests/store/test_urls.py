from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.store.urls import Url, redact


@pytest.mark.parametrize(
    ("text", "shown", "credentials"),
    [
        ("https://me:hush@a.example/m.onnx", "https://a.example/m.onnx", ("me", "hush")),
        ("HTTPS://hush@a.example/m.onnx?sig=x#top", "https://a.example/m.onnx", ("hush", "")),
        ("https://me:hu/sh@a.example/m", "https://a.example/m", ("me", "hu/sh")),
        ("https://me:h@u?s#h@nexus/m", "https://nexus/m", ("me", "h@u?s#h")),
        ("http://me:h@u/sh@10.0.0.1/m", "http://10.0.0.1/m", ("me", "h@u/sh")),
        ("http://me:123/sh@[::1]:80/m", "http://[::1]:80/m", ("me", "123/sh")),
        ("http://me:hu%2Fsh@localhost/m", "http://localhost/m", ("me", "hu/sh")),
        ("https://me:hush@a.example/you@b.org/m", "https://a.example/you@b.org/m", ("me", "hush")),
        ("https://a.example/a b.onnx?to=me@b.org/&sig=x", "https://a.example/a b.onnx", None),
        ("http://minio:9000/net@1.0/m@2.onnx", "http://minio:9000/net@1.0/m@2.onnx", None),
        ("s3://KEY:hu/sh@bucket/m?versionId=3", "s3://bucket/m", ("KEY", "hu/sh")),
        ("s3://bucket/me@b.org/m?.onnx", "s3://bucket/me@b.org/m?.onnx", None),
        ("hf://owner/name@v1/m.onnx", "hf://owner/name@v1/m.onnx", None),
        ("hf://hush@owner/name@v1/m.onnx", "hf://owner/name@v1/m.onnx", ("hush", "")),
        ("file:///data/me@b.org/m", "file:///data/me@b.org/m", None),
    ],
)
def test_secrets_are_told_from_the_rest(text, shown, credentials):
    url = Url.parse(text)
    assert (url.shown, url.credentials) == (shown, credentials)
    assert "hush" not in repr(url)
    url.check()


def test_a_password_is_not_sent_to_a_guessed_server():
    url = Url.parse("https://me:h@u/sh@a.example/m.onnx")
    assert url.shown == "https://a.example/m.onnx"
    with pytest.raises(ValueError, match="%2F"):
        url.check()


@settings(derandomize=True, max_examples=300)
@given(st.text("ab1:/@?#[]+= ", min_size=1), st.booleans())
def test_any_password_is_found_whole(password, escaped):
    password = f"X{password}X"
    typed = quote(password, safe="") if escaped else password
    url = Url.parse(f"http://me:{typed}@127.0.0.1:8000/m.onnx")
    assert (url.shown, url.credentials) == ("http://127.0.0.1:8000/m.onnx", ("me", password))


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("See 'https://me:hu/sh@a.example/m?sig=hush'.", "See 'https://a.example/m'."),
        ("No /tmp/https:/hush@a.example/a b?s=hush here", "No /tmp/https:/a.example/a b here"),
        ("No hf://owner/name@v1/m.onnx here", "No hf://owner/name@v1/m.onnx here"),
        ("Is it me@b.org?x=1", "Is it me@b.org?x=1"),
    ],
)
def test_a_message_loses_only_its_secrets(text, clean):
    assert redact(text) == clean
