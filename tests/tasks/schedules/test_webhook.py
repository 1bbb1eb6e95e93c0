import base64

import pytest

from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.schedules.webhook import check_webhook, post
from tests.webhooks import receiving

REPORT = {"channel": "20260101-000000-abcdef", "outcome": "passed", "text": "It passed."}


@pytest.mark.parametrize(
    "path", [f"/chat/hooks/{'a1' * 13}", "/v1/spaces/AAAA/messages?key=k", "/services/T1/B2/x"]
)
def test_a_chat_service_gets_only_the_text_which_calls_nobody(path):
    with receiving() as hook:
        assert post(hook.origin + path, REPORT | {"text": "@all <!channel>"}) == ""
    assert hook.posts == [{"text": "@\u200ball <\u200b!channel>"}]


@pytest.mark.parametrize("refusal", [400, 403, 404])
def test_so_does_one_that_is_known_only_by_its_refusal(refusal):
    with receiving(lambda document: refusal if "channel" in document else 200) as hook:
        assert post(hook.url, REPORT) == ""
    assert hook.posts == [REPORT, {"text": "It passed."}]


def test_any_other_server_gets_every_field_and_its_login():
    with receiving() as hook:
        url = hook.origin.replace("//", "//me:p@ss@") + "/hooks/deploy"
        check_webhook(url)
        assert post(url, REPORT) == ""
    assert hook.posts == [REPORT]
    assert hook.login == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_failure_names_only_the_host():
    with receiving(lambda document: 401) as hook:
        trouble = post(hook.url.replace("//", "//me:hush@"), REPORT)
    assert trouble == f"The webhook at {hook.origin}/... failed: it answered 401."


@pytest.mark.parametrize(
    "url", ["hooks.test/a", "ftp://hooks.test/a", "https:///a", "http://h/a b"]
)
def test_what_cannot_be_posted_to_is_refused(url):
    with pytest.raises(RequestError, match="not an http"):
        check_webhook(url)
