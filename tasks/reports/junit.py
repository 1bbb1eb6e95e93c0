"""A batch's status as a JUnit report, which CI services display."""

import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_report(status: Mapping[str, Any]) -> bytes:
    counts = status["counts"]
    root = ElementTree.Element("testsuites")
    suite = _element(
        root,
        "testsuite",
        name=f"graphkiln {status['batch']}",
        tests=counts["total"],
        failures=counts["failed"],
        errors=0,
        skipped=counts["total"] - counts["failed"] - counts["succeeded"],
    )
    for job in status["jobs"]:
        name = f"{job['profile']}-{job['precision']}-{job['target']}"
        case = _element(
            suite, "testcase", classname=job["model"], name=name, time=job["seconds"] or 0
        )
        if error := job["error"]:
            failure = _element(case, "failure", type=error["stage"], message=error["message"])
            failure.text = _NOT_XML.sub("?", f"{error['message']}\n{error['hint']}")
        elif job["state"] != "succeeded":
            _element(case, "skipped", message=job["state"])
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _element(parent: ElementTree.Element, tag: str, **attributes: Any) -> ElementTree.Element:
    texts = {name: _NOT_XML.sub("?", str(value)) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, texts)
