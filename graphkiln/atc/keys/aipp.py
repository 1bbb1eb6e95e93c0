"""GraphEngine's image preprocessing (AIPP) files, read into `images`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from graphkiln.atc.keys.config import Config, Place
from graphkiln.atc.keys.settings import Plain, Settings, effect

_KEY = "ge.insertOpFile"
_FORMATS = {
    "YUV420SP_U8": "yuv420sp",
    "XRGB8888_U8": "xrgb8888",
    "RGB888_U8": "rgb888",
    "YUV400_U8": "yuv400",
}
_YUV_TO_BGR = ((298, 516, 0), (298, -100, -208), (298, 0, 409))
_RGB_TO_YUV = ((66, 129, 25), (-38, -74, 112), (112, -94, -18))
_SIDES = ("top", "bottom", "left", "right")


def _numbered(*names: str) -> BeforeValidator:
    """Protobuf's text format may give an enumeration's number for its name."""
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    return BeforeValidator(
        lambda text: by_number.get(text, text) if isinstance(text, str) else text
    )


_Byte = Annotated[int, Field(ge=0, le=255)]
_Extent = Annotated[int, Field(ge=0, le=4096)]
_Start = Annotated[int, Field(ge=0, le=4095)]
_Pad = Annotated[int, Field(ge=0, le=32)]
_Coefficient = Annotated[int, Field(ge=-32768, le=32767)] | None
_Least = Annotated[float, Field(ge=0, le=255)]
_Half = Annotated[float, Field(ge=-65504, le=65504)]
_Format = Literal["YUV420SP_U8", "XRGB8888_U8", "RGB888_U8", "YUV400_U8"]


class _Block(BaseModel, extra="forbid"):
    aipp_mode: Annotated[Literal["static", "dynamic"], _numbered("static", "dynamic")]
    related_input_rank: Annotated[int, Field(ge=0)] = 0
    related_input_name: str = ""
    max_src_image_size: Annotated[int, Field(ge=0, lt=2**31)] = 0
    input_format: Annotated[_Format | None, _numbered(*_FORMATS)] = None
    src_image_size_w: _Extent = 0
    src_image_size_h: _Extent = 0
    rbuv_swap_switch: bool = False
    ax_swap_switch: bool = False

    crop: bool = False
    load_start_pos_w: _Start = 0
    load_start_pos_h: _Start = 0
    crop_size_w: _Extent = 0
    crop_size_h: _Extent = 0

    csc_switch: bool = False
    matrix_r0c0: _Coefficient = None
    matrix_r0c1: _Coefficient = None
    matrix_r0c2: _Coefficient = None
    matrix_r1c0: _Coefficient = None
    matrix_r1c1: _Coefficient = None
    matrix_r1c2: _Coefficient = None
    matrix_r2c0: _Coefficient = None
    matrix_r2c1: _Coefficient = None
    matrix_r2c2: _Coefficient = None
    input_bias_0: _Byte = 16
    input_bias_1: _Byte = 128
    input_bias_2: _Byte = 128
    output_bias_0: _Byte = 16
    output_bias_1: _Byte = 128
    output_bias_2: _Byte = 128

    mean_chn_0: _Byte = 0
    mean_chn_1: _Byte = 0
    mean_chn_2: _Byte = 0
    mean_chn_3: _Byte = 0
    min_chn_0: _Least = 0
    min_chn_1: _Least = 0
    min_chn_2: _Least = 0
    min_chn_3: _Least = 0
    var_reci_chn_0: _Half = 1
    var_reci_chn_1: _Half = 1
    var_reci_chn_2: _Half = 1
    var_reci_chn_3: _Half = 1

    padding: bool = False
    top_padding_size: _Pad = 0
    bottom_padding_size: _Pad = 0
    left_padding_size: _Pad = 0
    right_padding_size: _Pad = 0
    padding_value: _Half = 0

    # GraphEngine reserves all but the first of these. Templates list them, switched off.
    input_edge_idx: list[int] = []
    resize: bool = False
    resize_output_w: int = 0
    resize_output_h: int = 0
    support_rotation: bool = False
    rotation_angle: float = 0
    single_line_mode: bool = False
    cpadding_value: float = 0
    raw_rgbir_to_f16_n: int = 0

    def series(self, prefix: str, count: int) -> list[Any]:
        return [getattr(self, f"{prefix}{index}") for index in range(count)]


class _File(BaseModel, extra="forbid"):
    aipp_op: list[_Block]


@effect({_KEY: "Sets `images` from an AIPP file."})
def images(ge: Settings) -> Plain:
    ge.exclude(_KEY, "ge.dynamicDims", "E10047")
    if ge["input_format"] not in ("", "NCHW", "NHWC"):
        raise ge.bad("input_format", "image preprocessing needs NCHW or NHWC")
    file = Config.named_by(ge, _KEY, "E10052")
    blocks = file.prototext(_File, repeated={"aipp_op", "input_edge_idx"}).aipp_op
    by_input = {}
    for index, block in enumerate(blocks):
        place, name = ("aipp_op", index), block.related_input_name or f"#{block.related_input_rank}"
        if block.aipp_mode != blocks[0].aipp_mode:
            raise file.bad((*place, "aipp_mode"), "static and dynamic blocks cannot be mixed")
        if name in by_input:
            raise file.bad(place, "its input has a block already", "Set related_input_rank.")
        _check(file, place, block, has_image_gears="ge.dynamicImageSize" in ge)
        if block.ax_swap_switch and block.input_format != "XRGB8888_U8":
            ge.notes.append(f"{file.path}: ax_swap_switch has no effect without XRGB8888_U8.")
        dynamic = block.aipp_mode == "dynamic"
        image = {"dynamic_bytes": block.max_src_image_size} if dynamic else _static(block)
        by_input[name] = {**image, "layout": ge["input_format"] or "auto"}
    return {"images": by_input}


def _check(file: Config, place: Place, block: _Block, has_image_gears: bool) -> None:
    def expect(holds: object, field: str, problem: str) -> None:
        if not holds:
            raise file.bad((*place, field), problem)

    for field in ("input_edge_idx", "resize", "support_rotation", "single_line_mode"):
        expect(not getattr(block, field), field, "it is not supported; remove it")
    if block.aipp_mode == "dynamic":
        expect(block.max_src_image_size, "max_src_image_size", "dynamic mode needs it, above 0")
        return
    expect(block.input_format, "input_format", f"static mode needs one of {', '.join(_FORMATS)}")
    grey, subsampled = block.input_format == "YUV400_U8", block.input_format == "YUV420SP_U8"
    expect(not (grey and block.csc_switch), "csc_switch", "YUV400_U8 has no colour to convert")
    sized = block.src_image_size_h or block.src_image_size_w or block.crop or block.padding
    for axis in "hw":
        field = f"src_image_size_{axis}"
        size, start = getattr(block, field), getattr(block, f"load_start_pos_{axis}")
        expect(not (has_image_gears and sized), field, "image gears allow no size, crop or padding")
        expect(size or not sized, field, "crop, padding and the other size each need it")
        expect(not (subsampled and size % 2), field, "YUV420SP_U8 needs it even")
        if block.crop:
            field, length = f"crop_size_{axis}", getattr(block, f"crop_size_{axis}")
            expect(length or not block.padding, field, "with padding it must be given")
            expect(start + max(length, 1) <= size, field, f"the crop ends past the image's {size}")
            expect(not (subsampled and start % 2), f"load_start_pos_{axis}", "it must be even")


def _static(block: _Block) -> Plain:
    means = zip(block.series("mean_chn_", 4), block.series("min_chn_", 4), strict=True)
    image: Plain = {
        "format": _FORMATS[block.input_format or ""],
        "swap_channels": block.rbuv_swap_switch,
        "alpha_first": block.ax_swap_switch and block.input_format == "XRGB8888_U8",
        "mean": [mean + least for mean, least in means],
        "scale": block.series("var_reci_chn_", 4),
    }
    if block.src_image_size_h:
        image["size"] = (block.src_image_size_h, block.src_image_size_w)
    if block.crop:
        start = block.load_start_pos_h, block.load_start_pos_w
        image["crop"] = (*start, block.crop_size_h, block.crop_size_w)
    if block.csc_switch:
        from_yuv = block.input_format == "YUV420SP_U8"
        image["matrix"] = [
            [
                usual if given is None else given
                for given, usual in zip(block.series(f"matrix_r{row}c", 3), default, strict=True)
            ]
            for row, default in enumerate(_YUV_TO_BGR if from_yuv else _RGB_TO_YUV)
        ]
        bias = "input_bias" if from_yuv else "output_bias"
        image[bias] = block.series(f"{bias}_", 3)
    if block.padding:
        image["padding"] = [getattr(block, f"{side}_padding_size") for side in _SIDES]
        image["padding_value"] = block.padding_value
    return image
