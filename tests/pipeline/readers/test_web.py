import traceback
from email.utils import formatdate
from itertools import count

import pytest

from graphkiln.runtime.errors import ModelError
from tests.servers import LONG_AGO, Site
from tests.source_harness import version, versions_captured


def publish(site, number, folder=""):
    site.files |= {f"{folder}/{name}": content for name, content in version(number).items()}


@pytest.mark.parametrize(
    "headers_of",
    [
        lambda content: {"ETag": f'"{hash(content)}"'},
        lambda content: {"ETag": '"of-this-second"', "Last-Modified": formatdate(usegmt=True)},
        lambda content: {},
    ],
    ids=["etag", "just-written", "nothing"],
)
def test_a_model_replaced_between_its_files_is_read_again(site, headers_of):
    publish(site, 1)
    site.headers_of = headers_of
    site.before = lambda call: publish(site, 2) if call.path.endswith(".bin") else None
    assert versions_captured(f"{site.url}/m.onnx") == (2, 2)


def test_servers_that_disagree_on_a_tag_are_judged_by_the_content(site):
    publish(site, 1)
    tags = count()
    site.headers_of = lambda content: {"ETag": f'"{next(tags)}"', "Last-Modified": LONG_AGO}
    assert versions_captured(f"{site.url}/m.onnx") == (1, 1)


def test_a_model_that_keeps_changing_is_refused(site):
    numbers = count(1)
    site.before = lambda call: publish(site, next(numbers))
    with pytest.raises(ModelError, match="changed"):
        versions_captured(f"{site.url}/m.onnx")


@pytest.mark.parametrize(
    "fault",
    [(503, {}, b""), (429, {"Retry-After": "0"}, b""), (200, {"Content-Length": 99}, b"\x08")],
    ids=["503", "429", "cut-short"],
)
def test_a_passing_fault_is_tried_again(site, fault):
    publish(site, 1)
    site.before = lambda call: fault if len(site.calls) in (1, 3) else None
    assert versions_captured(f"{site.url}/m.onnx") == (1, 1)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [("me:hush", "me:hush"), ("hush", "hush:"), ("me:h@u/sh", "me:h@u/sh"), ("é:%2F", "é:/")],
)
def test_a_login_reaches_the_server_for_every_file(site, typed, sent):
    publish(site, 1, "/my models")
    site.before = lambda call: None if call.login == sent else (401, {}, b"")
    assert versions_captured(f"http://{typed}@{site.host}/my models/m.onnx") == (1, 1)


def test_a_signature_reaches_the_server_unchanged_for_every_file(site):
    publish(site, 1, "/my models")
    site.before = lambda call: None if call.query == "sig=a%2Fb+c=&x=1" else (403, {}, b"")
    assert versions_captured(f"{site.url}/my%20models/m.onnx?sig=a%2Fb+c=&x=1") == (1, 1)


def test_a_signature_may_be_good_for_one_request_only(site):
    publish(site, 1)
    site.before = lambda call: (403, {}, b"") if call.query and len(site.calls) > 1 else None
    assert versions_captured(f"{site.url}/m.onnx?once=1") == (1, 1)


def test_external_data_follows_the_models_redirect(site):
    publish(site, 1)
    publish(site, 2, "/v2")
    moved = 302, {"Location": "/v2/m.onnx"}, b""
    site.before = lambda call: moved if call.path == "/m.onnx" else None
    assert versions_captured(f"http://me:hush@{site.host}/m.onnx?sig=1") == (2, 2)
    assert {call.login for call in site.calls} == {"me:hush"}
    assert {call.query for call in site.calls if call.path.endswith(".bin")} == {"sig=1"}


@pytest.mark.parametrize("holds_the_data", [True, False])
def test_another_server_gets_neither_the_login_nor_the_query(site, holds_the_data):
    with Site().running() as other:
        publish(other, 1)
        if not holds_the_data:
            site.files["/w 1.bin"] = other.files.pop("/w 1.bin")
        moved = 302, {"Location": f"{other.url}/m.onnx"}, b""
        site.before = lambda call: moved if call.path == "/m.onnx" else None
        assert versions_captured(f"http://me:hush@{site.host}/m.onnx?sig=hush") == (1, 1)
    assert {(call.login, call.query) for call in other.calls} == {("", "")}


@pytest.mark.parametrize("status", [401, 404, 503])
def test_a_refusal_is_named_without_the_secrets(site, status):
    site.before = lambda call: (status, {}, b"")
    url = f"http://me:hush@{site.host}/a b.onnx?sig=hush"
    with pytest.raises(ModelError, match=f"/a b.onnx cannot be read.*answered {status}") as caught:
        versions_captured(url)
    assert "hush" not in "".join(traceback.format_exception(caught.value))
