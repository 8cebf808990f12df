"""TensorRT's runtime over the emulated driver.

The plan is real, built by TensorRT-RTX, but only a GPU can load it. In its place this runs the
graph from which the plan was built: standard operators on ONNX Runtime, and each plugin node
through the real plugin, made by the real registry. The doubles admit only the real classes' names.
"""

import ctypes
import hashlib
import itertools
import math
from types import SimpleNamespace
from unittest.mock import NonCallableMock

import numpy as np
import onnx_ir as ir
import onnxruntime

from boxforge.graph.edit import constant_of
from boxforge.graph.operators import DOMAIN
from boxforge.graph.widen import simulate_half
from boxforge.kernels import tensorrt
from boxforge.runtime.engine import builder
from tests.emulator.driver import Allocation

_STANDARD_PLUGINS = ("RoiAlign",)
_NO_KERNELS = b"kernels:"

graphs_by_plan = {}
"""It outlives a test, as the engine cache does."""


def install(monkeypatch, driver):
    trt, compile_plan = tensorrt.load(), builder.compile_plan

    def deserialize_cuda_engine(plan):
        assert driver.contexts, "TensorRT would pick a context of its own"
        known = graphs_by_plan.get(hashlib.sha256(plan).digest())
        if known and not registered and any(n.op_type in _STANDARD_PLUGINS for n in known[0].graph):
            return None
        return known and _double(trt.ICudaEngine, Engine(trt, driver, *known))

    # Mainline's registry is empty in a new process, until the application asks for its plugins.
    registered = []
    tensorrt.register_standard_plugins.cache_clear()
    if hasattr(trt, "init_libnvinfer_plugins"):
        register = trt.init_libnvinfer_plugins
        monkeypatch.setattr(
            trt, "init_libnvinfer_plugins", lambda *given: registered.append(register(*given))
        )

    runtime = _double(trt.Runtime, SimpleNamespace(deserialize_cuda_engine=deserialize_cuda_engine))
    monkeypatch.setattr(builder, "compile_plan", lambda *job: remember(compile_plan(*job), *job))
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)


def remember(plan, model, order):
    graphs_by_plan[hashlib.sha256(plan).digest()] = model, order.batch
    return plan


def _double(real_class, behaviour):
    """`behaviour`'s public members, and no others, if the real class has them all."""
    members = {name: getattr(behaviour, name) for name in dir(behaviour) if name[0] != "_"}
    assert set(members) <= set(dir(real_class))
    return NonCallableMock(spec_set=list(members), **members)


class Engine:
    device_memory_size_v2 = 4096

    def __init__(self, trt, driver, model, max_batch):
        simulate_half(model := model.clone())
        self._trt, self._driver, self._model, self._max_batch = trt, driver, model, max_batch
        self._tensors = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        self.num_io_tensors = len(self._tensors)
        self._stages = []
        for is_plugin, nodes in itertools.groupby(model.graph, lambda node: node.domain == DOMAIN):
            if is_plugin:
                self._stages += [PluginStage(trt, driver, node) for node in nodes]
            else:
                self._stages.append(StandardStage(model, list(nodes)))

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return self._trt.Dims([n if isinstance(n, int) else -1 for n in self._tensors[name].shape])

    def get_tensor_mode(self, name):
        modes = self._trt.TensorIOMode
        return modes.INPUT if self._tensors[name].is_graph_input() else modes.OUTPUT

    def create_runtime_config(self):
        config = NonCallableMock(spec_set=self._trt.IRuntimeConfig)
        config.create_runtime_cache = lambda: _double(self._trt.IRuntimeCache, RuntimeCache())
        return config

    def create_execution_context(self, config):
        cache = RuntimeCache()
        if isinstance(config, NonCallableMock) and config.set_runtime_cache.called:
            (cache,) = config.set_runtime_cache.call_args.args
        return _double(self._trt.IExecutionContext, Context(self, cache))


class RuntimeCache:
    """TensorRT-RTX's compiled kernels. Here they are one byte for each batch size that has run."""

    _kernels = _NO_KERNELS

    def serialize(self):
        return self._kernels

    def deserialize(self, blob):
        if valid := blob.startswith(_NO_KERNELS):
            self._kernels = blob
        return valid


class Context:
    def __init__(self, engine, cache):
        self._cache = cache
        self._engine, self._driver = engine, engine._driver
        self._shapes = {name: tuple(engine.get_tensor_shape(name)) for name in engine._tensors}
        self._addresses, self._inner, self._scratch, self._ran = {}, {}, None, False

    def set_device_memory(self, address, size):
        assert size >= self._engine.device_memory_size_v2
        self._driver.require_inside(address, size)
        self._scratch = address

    def set_input_shape(self, name, shape):
        assert not self._ran, "a captured graph depends on its context's shapes"
        if shape[0] > self._engine._max_batch or tuple(shape[1:]) != self._shapes[name][1:]:
            return False
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, address):
        assert address % 256 == 0, f"{name} is misaligned"
        self._addresses[name] = address
        return name in self._shapes

    def execute_async_v3(self, handle):
        graph, stream = self._engine._model.graph, self._driver.streams[handle]
        assert self._driver.contexts
        assert self._scratch
        assert self._ran or stream.captured is None, "enqueue once before capturing"
        assert all(-1 not in self._shapes[value.name] for value in graph.inputs)
        self._ran = True
        batch, arrays = self._shapes["images"][0], self._inner
        if (kernels := bytes([batch - 1])) not in self._cache.serialize().removeprefix(_NO_KERNELS):
            self._cache.deserialize(self._cache.serialize() + kernels)
            self._driver.compilations += 1
        for name, value in self._engine._tensors.items():
            shape = [batch if side == -1 else side for side in self._shapes[name]]
            arrays[name] = self._array(self._addresses[name], shape, value.dtype.numpy())
        for stage in self._engine._stages:
            stage.enqueue(arrays, handle, stream)
        return True

    def _array(self, address, shape, dtype):
        self._driver.require_inside(address, math.prod(shape) * dtype.itemsize)
        return _array_at(address, shape, dtype)


def _array_at(address, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_uint8 * size).from_address(address))


class StandardStage:
    def __init__(self, model, nodes):
        inside = set(nodes)
        reads = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
        inputs = [v for v in reads if v.producer() not in inside and not v.is_initializer()]
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        self._inputs, self._outputs = [v.name for v in inputs], [v.name for v in outputs]
        part = ir.convenience.extract(model.graph, inputs, outputs)
        proto = ir.to_proto(ir.Model(part, ir_version=model.ir_version))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def enqueue(self, arrays, handle, stream):
        feeds = {name: arrays[name] for name in self._inputs}
        if not set(self._outputs) <= set(arrays):  # a dry run tells the shapes
            blanks = {name: np.ones_like(array) for name, array in feeds.items()}
            for name, array in zip(
                self._outputs, self._session.run(self._outputs, blanks), strict=True
            ):
                arrays.setdefault(name, array)
        targets = [arrays[name] for name in self._outputs]

        def run():
            for target, result in zip(
                targets, self._session.run(self._outputs, feeds), strict=True
            ):
                target[...] = result

        stream.enqueue(run)


class PluginStage:
    def __init__(self, trt, driver, node):
        self._driver = driver
        fields = {name: attribute.value for name, attribute in node.attributes.items()}
        identity = node.op_type, fields.pop("plugin_version"), fields.pop("plugin_namespace")
        creator = trt.get_plugin_registry().get_creator(*identity)
        # As the parser hands them over.
        kinds = {"i": trt.PluginFieldType.INT32, "f": trt.PluginFieldType.FLOAT32}
        data = {name: np.array(value, ndmin=1) for name, value in fields.items()}
        data = {n: a.astype(f"{a.dtype.kind}4") for n, a in data.items()}
        given = [trt.PluginField(name, a, kinds[a.dtype.kind]) for name, a in data.items()]
        built = creator.create_plugin(
            node.name, trt.PluginFieldCollection(given), trt.TensorRTPhase.BUILD
        )
        stored = built.get_fields_to_serialize()
        loaded = creator.create_plugin(node.name, stored, trt.TensorRTPhase.RUNTIME)
        self._trt, self._node, self._plugin = trt, node, loaded.attach_to_context(None)

    def enqueue(self, arrays, handle, stream):
        for value in self._node.inputs:
            if value.is_initializer():
                arrays.setdefault(value.name, np.array(constant_of(value), order="C"))
        inputs = [arrays[value.name] for value in self._node.inputs]
        operator = self._plugin.operator
        shapes = operator.output_shapes([array.shape for array in inputs])
        for value, shape in zip(self._node.outputs, shapes, strict=True):
            if value.name not in arrays:
                arrays[value.name] = _junk(shape, value.dtype.numpy())
        outputs = [arrays[value.name] for value in self._node.outputs]
        described = self._negotiate(inputs, outputs)
        inputs = [
            _reformat(*pair, stream) if pair[0].ndim == 4 else pair[0]
            for pair in zip(inputs, described, strict=False)
        ]
        sides = described[: len(inputs)], described[len(inputs) :]
        size = self._plugin.get_workspace_size(*sides)
        workspace = Allocation(max(size, 1), pinned=False)
        self._driver.adopt(workspace, workspace.address, size)
        for array in inputs + outputs:
            self._driver.adopt(array, array.ctypes.data, array.nbytes)
        descriptions = [[tensor.desc for tensor in side] for side in sides]
        addresses = ([array.ctypes.data for array in side] for side in (inputs, outputs))
        self._plugin.on_shape_change(*descriptions)
        self._plugin.enqueue(*descriptions, *addresses, workspace.address, handle)
        stream.enqueue(lambda: (inputs, workspace.require_intact()))  # and `inputs` live till then

    def _negotiate(self, inputs, outputs):
        """Each tensor in turn takes the first format that the plugin accepts."""
        if not hasattr(self._trt, "TensorFormat"):  # the lean runtime, with nothing to choose
            return [self._describe(array, None) for array in inputs + outputs]
        formats, described = self._trt.TensorFormat, []
        for position, array in enumerate(inputs + outputs):
            for layout in (formats.LINEAR, formats.HWC, formats.HWC8):
                tried = [*described, self._describe(array, layout)]
                if self._plugin.supports_format_combination(position, tried, len(inputs)):
                    break
            else:
                raise AssertionError(f"{self._node.op_type} takes no {array.dtype} at {position}")
            described = tried
        return described

    def _describe(self, array, layout):
        description = self._trt.PluginTensorDesc()
        description.dims = self._trt.Dims(array.shape)
        if layout is not None:
            description.format = layout
        description.type = getattr(self._trt, array.dtype.name)
        bounds = self._trt.DynamicPluginTensorDesc()
        bounds.desc, bounds.min, bounds.max = description, description.dims, description.dims
        return bounds


def _junk(shape, dtype):
    return (
        np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8)
        .view(dtype)
        .reshape(shape)
    )


def _reformat(array, tensor, stream):
    """TensorRT's HWC8 pads the channels to a multiple of 8."""
    if (name := tensor.desc.format.name) == "LINEAR":
        return array
    pixels, channels = array.transpose(0, 2, 3, 1), array.shape[1]
    laid_out = _junk((*pixels.shape[:3], channels + -channels % 8 * (name == "HWC8")), array.dtype)
    stream.enqueue(lambda: np.copyto(laid_out[..., :channels], pixels))
    return laid_out
