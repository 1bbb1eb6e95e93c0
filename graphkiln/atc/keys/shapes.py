"""The effects of the keys for shapes, gears and outputs."""

import re
from itertools import combinations

from graphkiln.atc.keys.settings import Plain, Settings, effect
from graphkiln.pipeline.request.shapes import MAX_GEARS
from graphkiln.pipeline.request.values import MAX_SIZE

_SHAPES, _FORMAT = "ge.inputShape", "input_format"
_BATCH, _IMAGE, _DIMS = "ge.dynamicBatchSize", "ge.dynamicImageSize", "ge.dynamicDims"
_RANGES, _RANGES_BY_POSITION = "input_shape_range", "ge.exec.dataInputsShapeRange"
_FREE = "0.."
_NUMBER = "[0-9]{1,10}"

Shapes = dict[str, list[int | str]]
Axes = list[tuple[str, int]]


@effect(
    {
        _SHAPES: "Input shapes, as `a:1,3,-1;b:1~8`: sets `shapes` and `override_shapes`.",
        _RANGES: "Input shapes with ranges, as `a:[1~8,3,-1]`.",
        _RANGES_BY_POSITION: "Input shapes with ranges, in order, as `[1~8,3],[5,-1]`.",
        _BATCH: "Gears for the -1 on axis 0, as `1,2,4`.",
        _IMAGE: "Gears for the -1 height and width, as `416,416;832,832`.",
        _DIMS: "Gears with one size for each -1, in the order written, as `20,20;40,40`.",
        _FORMAT: "The inputs' layout, which tells image gears and AIPP where height and width are.",
    }
)
def shapes_and_gears(ge: Settings) -> Plain:
    for first, second in combinations([_BATCH, _IMAGE, _DIMS, _RANGES, _RANGES_BY_POSITION], 2):
        ge.exclude(first, second, "E10009")
    plain, ranges = _read_shapes(ge), _read_ranges(ge)
    for name in sorted(plain.keys() & ranges.keys()):
        ge.notes.append(f"{ge.name(_SHAPES)} has no effect on {name!r}, which has a range.")
    shapes = {**plain, **ranges, **_read_ranges_by_position(ge)}
    if _IMAGE not in ge and "ge.insertOpFile" not in ge:
        ge.no_effect(_FORMAT, "only image gears and AIPP need it; inputs keep the model's layout")
    gears = []
    for key, name_axes in {_BATCH: _batch_axes, _IMAGE: _image_axes, _DIMS: _all_axes}.items():
        if key in ge:
            axes = _free_axes(ge, key, shapes)
            names = name_axes(ge, shapes, axes)
            for (port, axis), name in zip(axes, names, strict=True):
                shapes[port][axis] = name
            gears = _read_gears(ge, key, sorted(set(names)) if key == _IMAGE else names)
    return {"shapes": shapes, "gears": gears, "override_shapes": True} if shapes else {}


@effect({"ge.outputNodeName": "Sets `outputs`, as tensor names or as `node:0;node:1`."})
def outputs(ge: Settings) -> Plain:
    return {"outputs": ge.items("ge.outputNodeName")}


def _read_shapes(ge: Settings) -> Shapes:
    shapes: Shapes = {}
    for entry in ge.items(_SHAPES):
        name, _, sizes = entry.rpartition(":")  # The last colon: TensorFlow's names hold one.
        if not name.strip() or name.strip() in shapes:
            problem = f"{name!r} is given twice" if name.strip() else f"{entry!r} has no NAME:"
            raise ge.bad(_SHAPES, problem, 'Write it as "a:1,3,224,224;b:1,4".', "E10002")
        shapes[name.strip()] = _read_sizes(ge, _SHAPES, sizes, "E10002")
    return shapes


def _read_ranges(ge: Settings) -> Shapes:
    shapes: Shapes = {}
    for entry in ge.items(_RANGES):
        name, _, sizes = (part.strip() for part in entry.rpartition(":"))
        if not (name and sizes.startswith("[") and sizes.endswith("]")):
            hint = 'Write it as "a:[8~20,3,-1];b:[5,3~9]".'
            raise ge.bad(_RANGES, f"{entry!r} is not NAME:[SIZES]", hint, "E10048")
        shapes[name] = _read_sizes(ge, _RANGES, sizes[1:-1], "E10048")
    return shapes


def _read_ranges_by_position(ge: Settings) -> Shapes:
    key = _RANGES_BY_POSITION
    text = "".join(ge[key].split())
    if not re.fullmatch(r"(\[[^][]*\][,;]?)*", text):
        raise ge.bad(key, "that is not a list of shapes", 'Write "[8~20,3],[5,-1]".', "E10048")
    shapes = re.findall(r"\[([^]]*)\]", text)
    return {f"#{n}": _read_sizes(ge, key, sizes, "E10048") for n, sizes in enumerate(shapes)}


def _read_sizes(ge: Settings, key: str, text: str, code: str) -> list[int | str]:
    sizes: list[int | str] = []
    for item in "".join(text.split()).split(",") if text.strip() else ():
        if span := re.fullmatch(f"({_NUMBER})~(-1|{_NUMBER})", item):
            low, high = int(span[1]), int(span[2])
            if 0 <= high < low or max(low, high) > MAX_SIZE:
                raise ge.bad(key, f"{item} is no range", "Write LOW~HIGH.", "E10048")
            sizes.append(f"{low}..{'' if high < 0 else high}")
        elif not re.fullmatch(f"-?{_NUMBER}", item):
            hint = "A dimension is a size, -1, or a range such as 1~8."
            raise ge.bad(key, f"{item!r} is no dimension", hint, "E10048" if "~" in item else code)
        elif int(item) != -1 and not 0 < int(item) <= MAX_SIZE:
            raise ge.bad(key, f"{item} is no size", "Give a positive size, or -1.", "E10011")
        else:
            sizes.append(_FREE if int(item) == -1 else int(item))
    return sizes


def _free_axes(ge: Settings, key: str, shapes: Shapes) -> Axes:
    ge.require(key, _SHAPES)
    axes = [
        (port, axis) for port in shapes for axis, size in enumerate(shapes[port]) if size == _FREE
    ]
    if "~" in "".join(entry.rpartition(":")[2] for entry in ge.items(_SHAPES)):
        raise ge.bad(_SHAPES, "ranges cannot go with gears", "Write -1 for them.", "E10040")
    if not axes:
        code = ("E10031" if any(shapes.values()) else "E10012") if key == _BATCH else "E10040"
        hint = f"Write -1 for each dimension that {ge.name(key)} sets."
        raise ge.bad(_SHAPES, "no dimension is -1", hint, code)
    ge.exclude("ge.inputHintShape", key, "E10047")
    return axes


def _batch_axes(ge: Settings, shapes: Shapes, axes: Axes) -> list[str]:
    for port, axis in axes:
        if axis != 0:
            hint = f"Batch gears set axis 0 alone; {ge.name(_DIMS)} sets any."
            raise ge.bad(_SHAPES, f"axis {axis} of {port!r} is -1", hint, "E10018")
    return ["batch"] * len(axes)


def _image_axes(ge: Settings, shapes: Shapes, axes: Axes) -> list[str]:
    layout = ge[_FORMAT] or ("NHWC" if ge["ge.frameworkType"] == "3" else "NCHW")
    if layout not in ("NCHW", "NHWC"):
        raise ge.bad(_FORMAT, "image gears need NCHW or NHWC", "Give one of those.")
    names = {layout.index("H"): "height", layout.index("W"): "width"}
    for port in dict(axes):
        if len(shapes[port]) != 4 or {axis for p, axis in axes if p == port} != names.keys():
            hint = f"In {layout}, write -1 for H and W, and for nothing else."
            raise ge.bad(_SHAPES, f"{port!r} is not an image of free size", hint, "E10019")
    return [names[axis] for _, axis in axes]


def _all_axes(ge: Settings, shapes: Shapes, axes: Axes) -> list[str]:
    return [f"gear_{position}" for position in range(len(axes))]


def _read_gears(ge: Settings, key: str, names: list[str]) -> list[dict[str, int]]:
    names = list(dict.fromkeys(names))
    gears = [gear.split(",") for gear in ge.items(key, "," if key == _BATCH else ";")]
    for size in (size.strip() for gear in gears for size in gear):
        if not re.fullmatch(_NUMBER, size) or not 0 < int(size) <= MAX_SIZE:
            raise ge.bad(key, f"{size!r} is no size", "Give positive whole numbers.", "E10038")
    sizes = [tuple(map(int, gear)) for gear in gears]
    if len(sizes) < 2:
        raise ge.bad(key, "there are fewer than 2 gears", "Or write the shape in full.", "E10035")
    if len(sizes) > MAX_GEARS:
        raise ge.bad(key, f"there are over {MAX_GEARS} gears", "Use a range instead.", "E10036")
    if (lengths := set(map(len, sizes))) != {len(names)}:
        code = "E10020" if key == _IMAGE else "E10037" if len(lengths) > 1 else "E10045"
        hint = "Give one size for each -1, with commas, and part the gears with semicolons."
        raise ge.bad(key, f"each gear needs {len(names)} sizes", hint, code)
    if len(set(sizes)) < len(sizes):
        raise ge.bad(key, "a gear is given twice", "Give each once.", "E10039")
    return [dict(zip(names, gear, strict=True)) for gear in sizes]
