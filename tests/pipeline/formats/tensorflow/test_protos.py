import subprocess
import sys


def test_reading_the_schema_loads_no_second_protobuf_into_the_process():
    """With protoc's, importing onnxruntime-extensions afterwards aborted."""
    code = """if True:
        import sys
        from graphkiln.pipeline.formats.tensorflow import protos
        assert protos.NodeDef(op="Add").op == "Add" and "grpc_tools" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
