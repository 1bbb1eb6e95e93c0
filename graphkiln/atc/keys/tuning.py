"""The effects of the keys of GraphEngine's tuner, AOE."""

from graphkiln.atc.keys.settings import Plain, Settings, effect

_SCOPES = {"1": "model", "2": "operators"}
_FOLDERS = {"ge.op_bank_path": "operator_bank", "ge.mdl_bank_path": "model_bank"}


@effect({"aoe_mode": "Sets `tune`, and `tune_scope`: 1 model, 2 operators."})
def mode(ge: Settings) -> Plain:
    if scope := _SCOPES.get(ge["aoe_mode"]):
        return {"tune": True, "tune_scope": scope}
    ge.no_effect("aoe_mode", "only 1, for subgraphs, and 2, for operators, tune inference")
    return {}


@effect({key: f"Sets `{name}`." for key, name in _FOLDERS.items()})
def banks(ge: Settings) -> Plain:
    return {name: ge[key] for key, name in _FOLDERS.items() if key in ge}
