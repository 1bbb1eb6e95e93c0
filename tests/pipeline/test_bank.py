"""The bank's files, and its commands."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from graphkiln.pipeline.bank import Bank, Record, decode, encode, merge, winners
from graphkiln.pipeline.fingerprint import kernels_fingerprint
from graphkiln.store import open_store, upkeep
from tests.commands import command
from tests.source_harness import bucket  # noqa: F401 (a fixture)

RECORD = Record(kernels_fingerprint(), "x86-64-v3", "cpu", "", "P(x=[1])", "gemm", 1.5, ("gemm",))


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHKILN_STORE", str(tmp_path / "store"))


def random_records(count):
    draw = random.Random(count)
    subjects = ((draw.choice("pqr"), draw.choice("abc")) for _ in range(count))
    return [
        replace(RECORD, problem=p, choice=c, speedup=draw.uniform(1, 2), tried=(c,))
        for p, c in subjects
    ]


def test_only_a_better_result_replaces_an_entry(bank):
    worse, better = (replace(RECORD, choice="strassen", speedup=s) for s in (1.2, 1.6))
    for added, winner in [(RECORD, RECORD), (worse, RECORD), (better, better), (worse, better)]:
        bank.add([added])
        assert winners(bank.read()) == [winner]
    assert len(bank.file_names()) == 1


def test_writers_at_once_lose_nothing(bank):
    records = random_records(60)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(bank.add, ([record] for record in records)))
    assert bank.read() == merge(records)


def test_collecting_everything_leaves_the_bank(bank):
    bank.add([RECORD])
    (store := open_store()).put(b"an object")
    assert upkeep.collect(store, 0, min_age=0).kept_bytes == 0
    assert bank.read() == [RECORD]


@pytest.mark.usefixtures("bucket")
def test_on_s3_a_target_keeps_apart_from_one_whose_name_it_begins(monkeypatch):
    longer = replace(RECORD, target=f"{RECORD.target}-vnni")
    monkeypatch.setenv("GRAPHKILN_STORE", "s3://bucket/s")
    bank = Bank(open_store().files)
    for record in (longer, replace(RECORD, speedup=1.1), RECORD):
        bank.add([record])
    assert [bank.read(each.target) for each in (RECORD, longer)] == [[RECORD], [longer]]


def test_no_changed_byte_gives_another_record():
    line = encode([RECORD])
    for place in range(len(line)):
        for damaged in (line[:place], line[:place] + bytes([line[place] ^ 1]) + line[place + 1 :]):
            assert decode(damaged)[0] in ([], [RECORD])


@pytest.mark.parametrize(
    "change",
    [{"target": "../up"}, {"speedup": float("nan")}, {"speedup": "9"}, {"choice": 1}, {"cpu": ""}],
)
def test_a_checksum_does_not_make_nonsense_sound(change):
    assert decode(encode([replace(RECORD, **change)])) == ([], 1)


def test_a_bank_is_listed_exported_and_merged(bank):
    assert "empty" in command("bank", "list").out
    bank.add([RECORD, outdated := replace(RECORD, kernels="0" * 16)])
    listed = command("bank", "list")
    assert all(text in listed.out for text in ("1.50x", "P(x=[1])", "x86-64-v3 on cpu"))
    assert "other kernels: 1" in listed.err
    command("bank", "export", "out.jsonl")
    Path("mixed.jsonl").write_bytes(encode([outdated]) + b"{broken\n")
    merging = "bank", "merge", "out.jsonl", "mixed.jsonl", "--folder", "other", "--json"
    assert command(*merging).json == {"better": 1, "other_kernels": 1, "damaged": 1}
    assert command(*merging).json["better"] == 0
    assert Bank.in_folder("other").read() == [RECORD]
    command("bank", "clear")
    assert bank.read() == [RECORD]
    command("bank", "clear", "--all")
    assert command("bank", "list", "--json").json["records"] == []


def test_a_file_that_is_no_bank_merges_nothing(bank):
    Path("good.jsonl").write_bytes(encode([RECORD]))
    Path("bad.jsonl").write_bytes(b"\xff\x00")
    for name, words in [("bad.jsonl", "no sound record"), ("absent", "cannot be read")]:
        assert words in command("bank", "merge", "good.jsonl", name, status=2).err
    assert bank.read() == []


@pytest.mark.parametrize("words", [["list"], ["export", "out.jsonl"], ["clear"]])
def test_a_mistyped_folder_is_not_an_empty_bank(words):
    assert "no folder" in command("bank", *words, "--folder", "absent", status=2).err


def test_a_problem_is_listed_by_its_operator_and_tensors(bank):
    problem = "Linear(x=float32[~8,4] parts=[Part(w=int8[4,2] alpha=2.0)] item_rows=1)"
    bank.add([replace(RECORD, problem=problem)])
    assert "Linear x=float32[~8,4] w=int8[4,2]" in command("bank", "list").out
    assert command("bank", "list", "--json").json["records"][0]["problem"] == problem
