"""Estimates a program's time on an H200 from XLA's real GPU compiler, on a machine that needs no GPU.

XLA fuses and schedules as it would on the device. Each launch then costs a fixed latency, plus the longer of
its memory traffic and its matrix products. This is a model and not a measurement: it knows nothing of caches,
occupancy or transcendental functions. It needs the extra `gpu-estimates`.
"""

import contextlib
import json
import math
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

import flaxlap
from flaxlap._src.kernels.runtime import library, self_check

LAUNCH_SECONDS = 2e-6
BYTES_PER_SECOND = 4.057e12  # This was measured for a plain pass over the H200's memory.
# We assume these operations per second for large products. They are about 70% of the data sheet's.
RATES = {"full": 48e12, "tf32": 350e12, "bf16": 700e12}
# Our kernels reached these shares of the bandwidth on the H200.
KERNEL_SHARES = {"flaxlap_attention": 0.3, "flaxlap_slogdet": 0.22}
SHARE_OF_OTHER_KERNELS = 0.9
PRODUCT_TILE = (32, 32, 8)  # A product is padded to multiples of these rows, columns and summands.

_H200 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 4814304000000 l2_cache_size: 52428800 device_memory_size: 150000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" device_description_str: "NVIDIA H200"
dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 patch: 0 }
"""
_LAUNCHING_NOTHING = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"),
}
_FLAXLAP = pathlib.Path(flaxlap.__file__).parent
_BODY_OF = {"while": "body", "call": "to_apply", "conditional": "branch_computations"}
_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


class Launch(NamedTuple):
    """One kernel on the device. The costs are those of one of its `count` runs."""

    kind: str  # This is "products", "fusions", or the name of a custom call.
    source: str
    shape: str
    count: int
    bytes: float
    operations: float
    seconds: float


class Estimate(NamedTuple):
    launches: list[Launch]
    temporary_bytes: int

    @property
    def seconds(self) -> float:
        return sum(launch.count * launch.seconds for launch in self.launches)

    def costliest(self, count: int) -> list[Launch]:
        return sorted(self.launches, key=lambda launch: -launch.count * launch.seconds)[:count]


class _Instruction(NamedTuple):
    shape: str
    op: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def callee(self, key: str) -> str:
        return self.attribute(rf"{key}=\{{?%([^,\s}}]+)")


_Computation = dict[str, _Instruction]  # The instructions are in order, and the last one is the result.


def _parse(text: str) -> dict[str, _Computation]:
    """Reads the computations of a compiled module. The main one gets the name "ENTRY"."""
    computations: dict[str, _Computation] = {}
    body: _Computation = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        header = _HEADER.match(line)
        instruction = _INSTRUCTION.match(line)
        if header:
            body = {}
            computations["ENTRY" if header[1] else header[2]] = body
        elif instruction:
            name, shape, op, operands, attributes = instruction.groups()
            body[name] = _Instruction(shape, op, re.findall(r"%([^,\s]+)", operands), attributes)
    return computations


def _source_lines(text: str) -> dict[str, str]:
    """Maps each stack frame of a compiled module to the nearest line outside flaxlap and other libraries."""

    def table(title: str) -> dict[str, str]:
        section = text.partition(f"\n{title}\n")[2].partition("\n\n")[0]
        return dict(line.split(" ", 1) for line in section.splitlines())

    def field(name: str, entry: str) -> str:
        return re.search(rf"\b{name}=(\d+)", entry)[1]

    files, locations = table("FileNames"), table("FileLocations")
    lines: dict[str, str] = {}
    for frame, entry in table("StackFrames").items():
        location = locations[field("file_location_id", entry)]
        path = pathlib.Path(files[field("file_name_id", location)].strip('"'))
        caller = str(int(field("parent_frame_id", entry)) - 1)  # XLA prints this number one too high.
        is_library = "site-packages" in path.parts or path.is_relative_to(_FLAXLAP)
        if is_library and caller in lines:
            lines[frame] = lines[caller]
        else:
            lines[frame] = f"{path.name}:{field('line', location)}"
    return lines


def _arrays(shape: str) -> list[tuple[str, list[int]]]:
    """Returns the dtype and the sizes of each array in a shape, which may be a tuple."""
    arrays = []
    for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", shape):
        arrays.append((dtype, [int(size) for size in sizes.split(",") if size]))
    return arrays


def _bytes(shape: str) -> float:
    total = 0.0
    for dtype, sizes in _arrays(shape):
        bits = re.search(r"\d+", dtype)
        total += math.prod(sizes) * (int(bits[0]) / 8 if bits else 1)
    return total


def _bytes_read(fusion: _Computation, name: str) -> float:
    """Counts the bytes of a value that a fusion touches. A slice reads only its part."""
    whole = _bytes(fusion[name].shape)
    total = 0.0
    for reader_name, reader in fusion.items():
        if name not in reader.operands:
            continue
        is_first = reader.operands[0] == name
        if reader.op == "bitcast":
            total += _bytes_read(fusion, reader_name)
        elif is_first and reader.op in ("slice", "dynamic-slice", "gather"):
            total += _bytes(reader.shape)
        elif not (is_first and reader.op == "dynamic-update-slice"):
            return whole
    return min(total, whole)


def _bytes_written(fusion: _Computation, result: _Instruction) -> float:
    """Counts the bytes that a fusion stores. An update in place writes only its part."""
    if result.op in ("tuple", "bitcast"):
        return sum(_bytes_written(fusion, fusion[name]) for name in result.operands)
    if result.op == "dynamic-update-slice":
        return _bytes(fusion[result.operands[1]].shape)
    return _bytes(result.shape)


def _traffic_of_fusion(fusion: _Computation) -> float:
    total = _bytes_written(fusion, list(fusion.values())[-1])
    for name, instruction in fusion.items():
        if instruction.op == "parameter":
            total += _bytes_read(fusion, name)
    return total


def _cublas_product(call: _Instruction, body: _Computation) -> tuple[float, float]:
    """Returns the operations of a call of cuBLAS, and their time on whole tiles."""
    config = json.loads(call.attributes.split("backend_config=")[1])["gemm_backend_config"]
    axes = config["dot_dimension_numbers"]
    extents = []
    for side, name in zip(("lhs", "rhs"), call.operands):
        dtype, sizes = _arrays(body[name].shape)[0]
        batch = math.prod(sizes[int(axis)] for axis in axes[f"{side}_batch_dimensions"])
        summands = math.prod(sizes[int(axis)] for axis in axes[f"{side}_contracting_dimensions"])
        extents.append(math.prod(sizes) // (batch * summands))
    extents.append(summands)

    precision = config["precision_config"]
    is_highest = "HIGHEST" in precision["operand_precision"] and "TF32" not in precision["algorithm"]
    if "16" in dtype:
        rate = RATES["bf16"]
    elif is_highest or dtype in ("f64", "c128"):
        rate = RATES["full"]
    else:
        rate = RATES["tf32"]
    operations_per_term = batch * (8 if dtype.startswith("c") else 2)
    padded = math.prod(math.ceil(extent / tile) * tile for extent, tile in zip(extents, PRODUCT_TILE))
    return operations_per_term * math.prod(extents), operations_per_term * padded / rate


def _products_in_fusion(fusion: _Computation) -> tuple[float, float]:
    """Returns the operations and the time of a fusion's products. XLA makes such fusions for a preset."""
    operations, seconds = 0.0, 0.0
    for dot in fusion.values():
        if dot.op != "dot":
            continue
        _, left_sizes = _arrays(fusion[dot.operands[0]].shape)[0]
        summed_axes = re.findall(r"\d+", dot.attribute(r"lhs_contracting_dims=\{(.*?)\}"))
        summands = math.prod(left_sizes[int(axis)] for axis in summed_axes)
        count = 2 * summands * math.prod(_arrays(dot.shape)[0][1])

        preset = re.search(r"algorithm=dot_(tf32|bf16)\w*?(?:_x(\d))?\b", dot.attributes)
        if preset:
            rate = RATES[preset[1]] / int(preset[2] or 1)
        elif "highest" in dot.attributes or "dot_f32" in dot.attributes:
            rate = RATES["full"]
        else:
            rate = RATES["tf32"]
        operations += count
        seconds += count / rate
    return operations, seconds


class _Module:
    """A compiled program, as XLA prints it."""

    def __init__(self, text: str) -> None:
        self._computations = _parse(text)
        self._lines = _source_lines(text)

    def launches(self, name: str = "ENTRY", count: int = 1) -> Iterator[Launch]:
        """Yields the launches of a computation that runs `count` times. A branch counts as its first case."""
        body = self._computations[name]
        for instruction in body.values():
            if instruction.op in _LAUNCHING_NOTHING or instruction.op.endswith("-done"):
                continue
            if instruction.op in _BODY_OF:
                trips = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
                yield from self.launches(instruction.callee(_BODY_OF[instruction.op]), count * trips)
                continue
            fusion = self._computations[instruction.callee("calls")] if instruction.op == "fusion" else {}
            # A fusion around a custom call only hands it slices, which it reads in place.
            calls = [inner for inner in fusion.values() if inner.op == "custom-call"]
            for call in calls:
                yield self._launch(call, fusion, count)
            if not calls:
                yield self._launch(instruction, body, count)

    def _launch(self, instruction: _Instruction, body: _Computation, count: int) -> Launch:
        kind, operations, compute_seconds, share = "fusions", 0.0, 0.0, 1.0
        traffic = _bytes(instruction.shape) + sum(_bytes(body[x].shape) for x in set(instruction.operands))
        if instruction.op == "fusion":
            fusion = self._computations[instruction.callee("calls")]
            traffic = _traffic_of_fusion(fusion)
            operations, compute_seconds = _products_in_fusion(fusion)
            kind = "products" if operations else "fusions"
        elif "gemm_backend_config" in instruction.attributes:
            kind = "products"
            operations, compute_seconds = _cublas_product(instruction, body)
            workspace = sum(sizes[0] for dtype, sizes in _arrays(instruction.shape) if dtype == "s8")
            traffic -= workspace
        elif instruction.op == "custom-call":
            kind = instruction.attribute(r'custom_call_target="([^"]+)"')
            if kind.startswith("flaxlap_"):
                share = KERNEL_SHARES.get(kind, SHARE_OF_OTHER_KERNELS)

        seconds = LAUNCH_SECONDS + max(traffic / (share * BYTES_PER_SECOND), compute_seconds)
        shape = re.sub(r"\{.*?\}|, s8\[\d+\]", "", instruction.shape)
        return Launch(kind, self._source(instruction), shape, count, traffic, operations, seconds)

    def _source(self, instruction: _Instruction) -> str:
        """Names the line and the operation that the launch's result comes from."""
        line = self._lines.get(instruction.attribute(r"stack_frame_id=(\d+)"), "")
        scopes = instruction.attribute(r'op_name="([^"]*)"') or instruction.op
        direction = "backward" if "transpose(" in scopes else ""
        return " ".join(word for word in (line, direction, scopes.split("/")[-1]) if word)


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Makes flaxlap trace and lower as the wheel does on a GPU whose kernels have passed their self-check."""
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(library, "is_loaded", lambda platform, kernels: True),
        mock.patch.object(library, "target", lambda op, platform: f"flaxlap_{op}"),
        mock.patch.object(self_check, "obstacle", lambda *_: None),
    ):
        yield


def estimate(fn: Callable[..., Any], *args: Any, precision: str = "highest") -> Estimate:
    """Compiles `fn` for an H200 under a default precision. Only the arguments' shapes and dtypes are read."""
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H200, topology="1x1x1")
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(topology.devices, ("gpu",)), jax.P())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    # Without a device XLA cannot time its choices. It usually picks Triton for a preset, and else cuBLAS.
    options = {
        "xla_gpu_mock_custom_calls": True,
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": precision in jax.lax.DotAlgorithmPreset.__members__,
    }
    with _as_on_a_gpu(), jax.default_matmul_precision(precision):
        compiled = jax.jit(fn).lower(*types).compile(options)
    launches = list(_Module(compiled.as_text()).launches())
    return Estimate(launches, compiled.memory_analysis().temp_size_in_bytes)
