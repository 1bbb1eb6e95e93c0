from tests.ops_harness import check_sizes, model_of


def test_operators_that_onnx_has_dropped():
    body = """a = Affine<alpha=2.0, beta=0.5>(x)
        i = ImageScaler<scale=0.5, bias=[1.0, -1.0]>(x)
        t = ScaledTanh<alpha=2.0, beta=0.5>(x)
        p = ParametricSoftplus<alpha=2.0, beta=0.5>(x)
        c = Crop<border=[1, 2, 0, 1]>(x)
        s = Crop<border=[1, 2, 0, 0], scale=[2, 3]>(x)
        d = DynamicSlice(x, [1], [-1], [3])"""
    check_sizes(model_of("float[1,2,h,w] x", body, opset=8), {"h": 4, "w": 5}, {"h": 9, "w": 4})
