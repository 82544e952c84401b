"""The ctypes mirror against the header, and the library that the package holds."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch

from optim8 import _library as lib
from optim8 import _native

ROOT = Path(__file__).parents[2]
INCLUDE = ROOT / "include"
STRUCTS = {
    "o8" + re.sub("([A-Z])", r"_\1", name).lower(): value
    for name, value in vars(lib).items()
    if isinstance(value, type) and ctypes.Structure in value.__bases__
}
C_TYPES = {
    ctypes.c_bool: "bool",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint64: "uint64_t",
}


def claims():
    native = {"o8_slot": _native.Slot, "o8_footprint": _native.Footprint}
    for name, struct in (STRUCTS | native).items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            member = f"(({name} *)0)->{field}"
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
            if kind in C_TYPES:
                yield f"_Generic({member}, {C_TYPES[kind]}: 1, default: 0)"
            else:
                yield f"_Generic({member}, {': 0, '.join(C_TYPES.values())}: 0, default: 1)"
    for prefix, names in {"": lib.RULES, "CODEC_": lib.CODECS, "ROUND_": lib.ROUNDINGS}.items():
        yield from (f"O8_{prefix}{name.upper()} == {value}" for value, name in enumerate(names))
    dtypes = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.half, "F64": torch.double}
    yield from (f"O8_{name} == {lib.DTYPES[dtype]}" for name, dtype in dtypes.items())
    yield f"O8_RULE_COUNT == {len(lib.RULES)}"
    yield f"O8_BLOCK_SIZE == {lib.BLOCK_SIZE} && O8_MAX_STATES == {lib.MAX_STATES}"
    yield "O8_CPU == 0 && O8_CUDA == 1 && O8_INVALID_ARGUMENT == 1 && O8_OUT_OF_MEMORY == 2"
    yield "sizeof(o8_state_header) == 24 && offsetof(o8_state_header, step) == 0"
    yield "offsetof(o8_state_header, nonfinite) == 8 && offsetof(o8_state_header, ratio_eps) == 16"


def compile_with(files, assertions):
    source = "".join(f'#include "{file}"\n' for file in files)
    source += "".join(f'_Static_assert({each}, "{each}");\n' for each in assertions)
    command = ["cc", "-fsyntax-only", f"-I{ROOT}", f"-I{INCLUDE}", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_the_compiler_confirms_each_offset_type_and_constant():
    assert {"o8_options", "o8_step_state"} < STRUCTS.keys()
    compile_with(["python/native/footprint.c"], claims())


def test_the_copy_of_dlpack_is_laid_out_as_pytorchs():
    view = ("data", "ndim", "shape", "strides", "byte_offset")
    fields = [("dl_tensor", name, "DLTensor", name) for name in view] + [
        ("dl_tensor", "device_type", "DLTensor", "device.device_type"),
        ("dl_tensor", "device_id", "DLTensor", "device.device_id"),
        ("dl_tensor", "type_code", "DLTensor", "dtype.code"),
        ("dl_tensor", "bits", "DLTensor", "dtype.bits"),
        ("dl_exchange_api", "view", "DLPackExchangeAPI", "dltensor_from_py_object_no_sync"),
    ]
    offsets = ["offsetof({}, {}) == offsetof({}, {})".format(*each) for each in fields]
    theirs = Path(torch.__file__).parent / "include/ATen/dlpack.h"
    size = "sizeof(dl_tensor) == sizeof(DLTensor)"
    compile_with(["python/native/foreign.h", theirs], [size, *offsets])


@pytest.mark.parametrize("name", STRUCTS)
def test_no_field_hides_in_the_padding(name):
    header = re.sub(r"/\*.*?\*/", "", (INCLUDE / "optim8/optim8.h").read_text(), flags=re.DOTALL)
    body = re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)[1]
    fields = re.findall(r"(\w+)(?:\[\w+\])?[,;]", body)
    assert fields == [field for field, _ in STRUCTS[name]._fields_]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_cuda_says_why_there_is_none():
    config = lib.default_config()
    config.device.kind = 1
    with pytest.raises(RuntimeError, match="CUDA"):
        lib.check(lib.c.o8_step(config, None, 0, None, None, None))


def test_the_process_has_one_openmp_runtime():
    maps = Path("/proc/self/maps").read_text()
    assert len(set(re.findall(r"/\S*/lib(?:g|i)?omp[^/\s]*", maps))) == 1
