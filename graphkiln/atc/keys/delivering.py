"""The effects of the keys for caches, reports, and the files that go beside a model."""

import json

from graphkiln.atc.keys.settings import Plain, Settings, effect


@effect({"ge.externalWeight": "Sets `external_weights`: 0 off, 1 shared, 2 own."})
def external_weights(ge: Settings) -> Plain:
    return {"external_weights": ("off", "shared", "own")[int(ge["ge.externalWeight"])]}


@effect(
    {
        "ge.saveOriginalModel": "Sets `save_original`.",
        "ge.originalModelFile": "Sets `original_name`.",
    }
)
def original_model(ge: Settings) -> Plain:
    if ge.on("ge.saveOriginalModel"):
        return {"save_original": True, "original_name": ge["ge.originalModelFile"]}
    ge.no_effect("ge.originalModelFile", f"{ge.name('ge.saveOriginalModel')} is not true")
    return {}


@effect({"ge.exportCompileStat": "1 and 2 set `fusion_report`."})
def statistics(ge: Settings) -> Plain:
    return {"fusion_report": ge["ge.exportCompileStat"] != "0"}


@effect(
    {
        "ge.graph_compiler_cache_dir": "Sets `store`.",
        "ge.op_compiler_cache_dir": "Sets `store`, unless ge.graph_compiler_cache_dir does.",
        "ge.op_compiler_cache_mode": "force and disable switch `cache` off.",
    }
)
def caches(ge: Settings) -> Plain:
    models, kernels = "ge.graph_compiler_cache_dir", "ge.op_compiler_cache_dir"
    if models in ge:
        ge.no_effect(kernels, f"kernels are cached with the models, in {ge.name(models)}")
    folder = ge[models] or ge[kernels]
    store = {"store": str(ge.path(folder))} if folder else {}
    return {**store, "cache": ge["ge.op_compiler_cache_mode"] in ("", "enable")}


@effect(
    {
        "ge.display_model_info": "1 sets `summary` to full.",
        "ge.screen_print_mode": "disable sets `summary` to none.",
    }
)
def summary(ge: Settings) -> Plain:
    if ge.on("ge.display_model_info"):
        return {"summary": "full"}
    return {"summary": "none"} if ge["ge.screen_print_mode"] == "disable" else {}


@effect(
    {
        "ge.exec.profilingMode": "1 sets `profile`, by default to the current folder.",
        "ge.exec.profilingOptions": "A JSON object whose `output` is the folder for `profile`.",
    }
)
def profiling(ge: Settings) -> Plain:
    key = "ge.exec.profilingOptions"
    try:
        fields = {**json.loads(ge[key] or "{}")}
    except (ValueError, TypeError, RecursionError):
        raise ge.bad(key, "that is not a JSON object", 'Write {"output": "FOLDER"}.') from None
    if not ge.on("ge.exec.profilingMode"):
        ge.no_effect(key, f"{ge.name('ge.exec.profilingMode')} is not 1")
        return {}
    if others := sorted(fields.keys() - {"output"}):
        ge.notes.append(
            f"In {ge.name(key)}, {', '.join(others)} has no effect: every task is timed."
        )
    return {"profile": str(fields.get("output") or ".")}
