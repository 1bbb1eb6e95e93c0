from graphkiln.cli.batch_output import print_status


def test_a_narrow_table_breaks_a_variant_between_its_words(capsys):
    job = {"model": "a-model-with-a-long-name", "profile": "long-sequences", "precision": "fp32"}
    job |= {"target": "x86-64-v3", "state": "succeeded", "cached": False, "verified": True}
    job |= {"unverified": None, "bytes": 123_400_000, "seconds": 12.5, "speed": None}
    job |= {"unmeasured": None}
    counts = dict.fromkeys(["cached", "failed", "cancelled", "running", "queued"], 0)
    status = {"batch": "b", "state": "succeeded", "jobs": [job], "failures": [], "waiting": []}
    print_status(status | {"counts": counts | {"total": 1, "succeeded": 1}})
    assert {"long-sequences", "fp32", "x86-64-v3"} <= set(capsys.readouterr().out.split())
