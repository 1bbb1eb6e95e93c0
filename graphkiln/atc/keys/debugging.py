"""The effects of the keys for tensor dumps and overflow checks."""

import re

from graphkiln.atc.keys.settings import Plain, Settings, effect

_DUMP, _OVERFLOW = "ge.exec.enableDump", "ge.exec.enableDumpDebug"
_PATH, _LAYERS, _SIDE = "ge.exec.dumpPath", "ge.exec.dumpLayer", "ge.exec.dumpMode"
_RUNS, _DATA = "ge.exec.dumpStep", "ge.exec.dumpData"


@effect(
    {
        _DUMP: f"1 sets `dump` to {_PATH}.",
        _PATH: "The folder for `dump`.",
        _LAYERS: "Sets `dump_nodes`, from names parted by spaces.",
        _SIDE: "Sets `dump_side`.",
        _RUNS: "Sets `dump_runs`, as `0|3-5|10`.",
        _DATA: "stats sets `dump_statistics`.",
    }
)
def dumps(ge: Settings) -> Plain:
    if not ge.on(_DUMP):
        for key in (_PATH, _LAYERS, _SIDE, _RUNS, _DATA):
            ge.no_effect(key, f"{ge.name(_DUMP)} is not 1")
        return {}
    if ge.on(_OVERFLOW):
        raise ge.conflict(_DUMP, _OVERFLOW, "E10056")
    ge.require(_DUMP, _PATH)
    runs = ge.items(_RUNS, "|")
    if not all(re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})?", item) for item in runs):
        raise ge.bad(_RUNS, "that is not a list of steps", "Write it as 0|3-5|10.")
    return {
        "dump": str(ge.path(ge[_PATH])),
        "dump_nodes": ge[_LAYERS].split(),
        "dump_side": ge[_SIDE] or "output",
        "dump_runs": [item.replace("-", "..") for item in runs],
        "dump_statistics": ge[_DATA] == "stats",
    }


@effect({_OVERFLOW: "1 sets `check_overflow`.", "ge.status_check": "1 sets `check_overflow`."})
def overflow(ge: Settings) -> Plain:
    return {"check_overflow": True} if ge.on(_OVERFLOW) or ge.on("ge.status_check") else {}
